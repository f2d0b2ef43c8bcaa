apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: sluice
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
  # In an upgrade, the old pod stands by until the new one has been ready for this long, and resumes
  # if the new one fails.
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
      annotations:
        # The cluster autoscaler would otherwise evict sluice together with the pods whose hooks need it.
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
        # Without this, `kubectl exec` and `kubectl logs` first print which container they chose.
        kubectl.kubernetes.io/default-container: sluice
    spec:
      serviceAccountName: sluice
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      # Keep this above --shutdown-timeout, and above the timeout of any preStop hook that uses the
      # drain gate, because sluice answers the waiting hooks before it exits.
      terminationGracePeriodSeconds: 100
      initContainers:
        # Only a privileged container can write the conntrack sysctls.
        - name: kernel
          image: sluice
          args: [--init-only, --config=/etc/sluice/config.yaml]
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
      containers:
        # The container declares no ports. On the host network they would count as host ports, and
        # the new pod of an upgrade could not be scheduled beside the old one.
        - name: sluice
          image: sluice
          args:
            - --config=/etc/sluice/config.yaml
            - --hostname-override=$(NODE_NAME)
            - --drain-peers=kube-system/sluice
            - --shutdown-timeout=90s
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          # Two pods share the host network during an upgrade, so an HTTP probe could reach the wrong one.
          # The container runtime starts a process for each probe, which is why they are far apart.
          readinessProbe:
            exec: {command: [sluice, probe, ready]}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [sluice, probe, live]}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 3
          # There are no limits, because a throttled or killed proxy leaves its node with outdated rules.
          resources:
            requests: {cpu: 25m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock, readOnly: true}
      volumes:
        # sluice holds this lock while it changes legacy iptables.
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: config
          configMap: {name: sluice}
