{{- define "sluice.image" -}}
{{- with .Values.image -}}
{{- if .digest -}}
{{ .repository }}@{{ .digest }}
{{- else if kindIs "float64" .tag -}}
{{ fail "image.tag is a number, which YAML may have changed (1.10 becomes 1.1); put it in quotes" }}
{{- else -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}
{{- end -}}
{{- end -}}
{{- end -}}
