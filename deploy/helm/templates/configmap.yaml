{{- $config := omit (deepCopy .Values.config) "apiVersion" "kind" }}
{{- if .Values.podMonitor.enabled }}
{{- $config = merge $config (dict "metricsBindAddress" "0.0.0.0:10249") }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  {{- include "sluice.commonLabels" . }}
data:
  config.yaml: |
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    kind: KubeProxyConfiguration
    {{- toYaml $config | nindent 4 }}
