# Adds the drain gate's preStop hook to the pods of every namespace with the label sluice/drain=enabled.
# See docs/draining.md. On Kubernetes 1.34 and 1.35, replace v1 with v1beta1 in both objects.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: sluice-drain
spec:
  # A pod without the hook is better than a pod that cannot be created.
  failurePolicy: Ignore
  # Webhooks run after policies. A proxy that one of them injects needs the hook too.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    namespaceSelector:
      matchLabels: {sluice/drain: enabled}
    objectSelector:
      matchExpressions:
        - {key: sluice/drain, operator: NotIn, values: [disabled]}
        - {key: app.kubernetes.io/name, operator: NotIn, values: [sluice]}
    resourceRules:
      # The hooks of a pod that exists cannot be changed.
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: not-of-a-job
      expression: >-
        !object.metadata.?ownerReferences.orValue([]).exists(owner,
          owner.kind == 'Job' && owner.apiVersion.startsWith('batch/'))
    # The kubelet runs a static pod from its file, so the mirror pod would show a hook that never runs.
    - name: not-a-mirror-pod
      expression: >-
        !object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()
    - name: not-on-windows
      expression: >-
        object.spec.?os.?name.orValue('') != 'windows' &&
        object.spec.?nodeSelector[?'kubernetes.io/os'].orValue('') != 'windows'
    - name: has-time-to-wait
      expression: object.spec.terminationGracePeriodSeconds >= 2
  variables:
    # This must be sluice's --drain-port.
    - name: port
      expression: "10266"
    # This is enough for the default health check of AWS, the slowest cloud. A Service's last pod waits
    # for the whole timeout, so the timeout must not grow with the grace period for ever.
    - name: maxTimeout
      expression: "70"
    - name: grace
      expression: int(object.spec.terminationGracePeriodSeconds)
    # The program keeps at least 5 s after SIGTERM, or half of a grace period under 10 s.
    - name: timeout
      expression: >-
        [variables.grace < 10 ? variables.grace / 2 : variables.grace - 5, variables.maxTimeout].min()
    # A pod that backs no Service waits for `settle`, by default 10 s, and must not time out before that.
    - name: path
      expression: >-
        '/drain?timeout=' + string(variables.timeout) + 's' +
        (variables.timeout < 10 ? '&settle=' + string(variables.timeout) + 's' : '')
    - name: isOnHost
      expression: object.spec.?hostNetwork.orValue(false)
    - name: containers
      expression: >-
        object.spec.containers.transformList(index, container,
          {'at': dyn('/spec/containers/' + string(index)), 'spec': dyn(container)})
    # Of the init containers, only sidecars may have hooks.
    - name: sidecars
      expression: >-
        object.spec.?initContainers.orValue([]).transformList(index, container,
          container.?restartPolicy.orValue('') == 'Always',
          {'at': dyn('/spec/initContainers/' + string(index)), 'spec': dyn(container)})
    - name: targets
      expression: >-
        (variables.containers + variables.sidecars).filter(it,
          size(it.spec.?ports.orValue([])) > 0 && !it.spec.?lifecycle.?preStop.hasValue())
  mutations:
    # The kubelet finds no IP for the hook of a host-network pod, so that hook names the host, and a port
    # that identifies the pod. Pod Security forbids `host` only where it forbids the host network too.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.targets.filter(it, !has(it.spec.lifecycle)).map(it,
            JSONPatch{op: 'add', path: it.at + '/lifecycle', value: {}}
          ) + variables.targets.map(it,
            JSONPatch{op: 'add', path: it.at + '/lifecycle/preStop', value: {'httpGet': {
              'host': dyn(variables.isOnHost ? '127.0.0.1' : ''),
              'port': dyn(variables.port),
              'path': dyn(variables.path +
                (variables.isOnHost ? '&port=' + string(it.spec.ports[0].containerPort) : ''))
            }}}
          )
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: sluice-drain
spec:
  policyName: sluice-drain
