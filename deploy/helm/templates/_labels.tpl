{{- /* Takes the root, and optionally more labels. The name always wins, because the selectors use it. */ -}}
{{- define "sluice.labels" -}}
{{- $more := rest . | first | default dict -}}
{{- merge (dict "app.kubernetes.io/name" "sluice") $more ((first .).Values.commonLabels | default dict) | toJson -}}
{{- end -}}

{{- /* The field `labels` of an object that has none of its own. */ -}}
{{- define "sluice.commonLabels" -}}
{{- with .Values.commonLabels }}
  labels: {{ toJson . }}
{{- end -}}
{{- end -}}
