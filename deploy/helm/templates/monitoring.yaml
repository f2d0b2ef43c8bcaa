{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) (.Values.podMonitor.labels | default dict) (.Values.commonLabels | default dict) | toJson }}
spec:
  # This sets the label job="sluice", which the alerts and the dashboard select on.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
  podMetricsEndpoints:
    # The pod declares no port, so the scrape target is built from the pod's IP.
    - relabelings:
        - {action: drop, sourceLabels: [__meta_kubernetes_pod_container_init], regex: "true"}
        - sourceLabels: [__meta_kubernetes_pod_ip]
          regex: "([^:]+)"
          replacement: "$1:10249"
          targetLabel: __address__
        - sourceLabels: [__meta_kubernetes_pod_ip]
          regex: "(.*:.*)"
          replacement: "[$1]:10249"
          targetLabel: __address__
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) (.Values.alerts.labels | default dict) (.Values.commonLabels | default dict) | toJson }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: sluice-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) (.Values.dashboard.labels | default dict) (.Values.commonLabels | default dict) | toJson }}
data:
  sluice.json: |
    {{- .Files.Get "dashboard.json" | nindent 4 }}
{{- end }}
