{{- /* The comments in deploy/drain-policy.yaml explain this policy. A test checks that the two files agree. */ -}}
{{- if (.Values.drainPolicy).enabled }}
{{- $maxTimeout := int .Values.drainPolicy.maxTimeoutSeconds }}
{{- if or (lt $maxTimeout 1) (gt $maxTimeout 86400) }}
{{- fail "drainPolicy.maxTimeoutSeconds must be a number from 1 to 86400" }}
{{- end }}
{{- $version := "" }}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
{{- if $.Capabilities.APIVersions.Has (print . "/MutatingAdmissionPolicy") }}
{{- $version = . }}
{{- end }}
{{- end }}
{{- if not $version }}
{{- fail "drainPolicy.enabled is set, but the API server does not serve MutatingAdmissionPolicy: see docs/draining.md for how to turn it on. With helm template, pass --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" }}
{{- end }}
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: sluice-drain
  {{- include "sluice.commonLabels" . }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    namespaceSelector:
      matchLabels: {sluice/drain: enabled}
    objectSelector:
      matchExpressions:
        - {key: sluice/drain, operator: NotIn, values: [disabled]}
        - {key: app.kubernetes.io/name, operator: NotIn, values: [sluice]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: not-of-a-job
      expression: >-
        !object.metadata.?ownerReferences.orValue([]).exists(owner,
          owner.kind == 'Job' && owner.apiVersion.startsWith('batch/'))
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
    - name: port
      expression: {{ include "sluice.drainPort" . | quote }}
    - name: maxTimeout
      expression: {{ quote $maxTimeout }}
    - name: grace
      expression: int(object.spec.terminationGracePeriodSeconds)
    - name: timeout
      expression: >-
        [variables.grace < 10 ? variables.grace / 2 : variables.grace - 5, variables.maxTimeout].min()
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
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: sluice-drain
  {{- include "sluice.commonLabels" . }}
spec:
  policyName: sluice-drain
{{- end }}
