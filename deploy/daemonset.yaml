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
  # The old pod stays, ready to resume, until the new one has worked for this long.
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
      # Otherwise every `kubectl exec` and `kubectl logs` begins with a notice of its choice.
      annotations:
        kubectl.kubernetes.io/default-container: sluice
    spec:
      serviceAccountName: sluice
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      # Above --shutdown-timeout, which is above the timeout of the drain hooks that it may hold.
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
        # It declares no ports: on the host's network they would keep a second pod off the node.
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
          # During a surge, an HTTP probe could reach the other pod.
          readinessProbe:
            exec: {command: [sluice, probe, ready]}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [sluice, probe, live]}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # No limits: a throttled or killed proxy leaves its node with stale rules.
          resources:
            requests: {cpu: 25m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
      volumes:
        - name: config
          configMap: {name: sluice}
