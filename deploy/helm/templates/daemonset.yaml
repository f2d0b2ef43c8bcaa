{{- /* The comments in deploy/daemonset.yaml explain these settings. A test checks that the two files agree. */ -}}
{{- if not (hasPrefix "https://" (toString .Values.apiServer)) }}
{{- fail "sluice needs the API server's own address, because no ClusterIP works until sluice runs: pass --set apiServer=https://HOST:PORT" }}
{{- end }}
{{- $image := printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: sluice
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
      annotations:
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
        kubectl.kubernetes.io/default-container: sluice
    spec:
      serviceAccountName: sluice
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      tolerations:
        - operator: Exists
      terminationGracePeriodSeconds: {{ add .Values.shutdownTimeoutSeconds 10 }}
      initContainers:
        - name: kernel
          image: {{ $image | quote }}
          args: {{ concat (list "--init-only" "--config=/etc/sluice/config.yaml") .Values.extraArgs | toJson }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
      containers:
        - name: sluice
          image: {{ $image | quote }}
          args:
            - {{ printf "--master=%s" .Values.apiServer | quote }}
            - --config=/etc/sluice/config.yaml
            - --hostname-override=$(NODE_NAME)
            - --drain-peers={{ .Release.Namespace }}/sluice
            - --shutdown-timeout={{ int .Values.shutdownTimeoutSeconds }}s
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          readinessProbe:
            exec: {command: [sluice, probe, ready]}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [sluice, probe, live]}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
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
