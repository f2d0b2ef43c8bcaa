{{- /* The comments in deploy/daemonset.yaml explain these settings. A test checks that the two files agree. */ -}}
{{- if not (hasPrefix "https://" (toString .Values.apiServer)) }}
{{- fail "sluice needs the API server's own address, because no ClusterIP works until sluice runs: pass --set apiServer=https://HOST:PORT" }}
{{- end }}
{{- $image := include "sluice.image" . }}
{{- $annotations := dict "cluster-autoscaler.kubernetes.io/enable-ds-eviction" "false" "kubectl.kubernetes.io/default-container" "sluice" }}
{{- /* `helm upgrade --reuse-values` leaves out the defaults of values that the old chart lacked. */}}
{{- $tolerations := hasKey .Values "tolerations" | ternary .Values.tolerations (list (dict "operator" "Exists")) }}
{{- $priority := hasKey .Values "priorityClassName" | ternary .Values.priorityClassName "system-node-critical" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  labels: {{ include "sluice.labels" (list .) }}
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
      labels: {{ include "sluice.labels" (list . .Values.podLabels) }}
      annotations: {{ merge (dict) (.Values.podAnnotations | default dict) $annotations | toJson }}
    spec:
      serviceAccountName: sluice
      hostNetwork: true
      priorityClassName: {{ quote $priority }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      tolerations: {{ toJson $tolerations }}
      terminationGracePeriodSeconds: {{ add .Values.shutdownTimeoutSeconds 10 }}
      initContainers:
        - name: kernel
          image: {{ $image | quote }}
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          args: {{ concat (list "--init-only" "--config=/etc/sluice/config.yaml") .Values.extraArgs | toStrings | toJson }}
          {{- with .Values.extraEnv }}
          env: {{ toJson . }}
          {{- end }}
          {{- with .Values.initResources }}
          resources: {{ toJson . }}
          {{- end }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
      containers:
        - name: sluice
          image: {{ $image | quote }}
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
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
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          readinessProbe:
            exec: {command: [sluice, probe, ready]}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [sluice, probe, live]}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 3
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
