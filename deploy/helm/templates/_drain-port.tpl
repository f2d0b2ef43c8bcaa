{{- /* The drain gate's port: the last --drain-port in extraArgs, or the default. */ -}}
{{- define "sluice.drainPort" -}}
{{- $flags := regexFindAll "--drain-port[= ][0-9]+" (join " " .Values.extraArgs) -1 -}}
{{- last $flags | default "10266" | regexFind "[0-9]+" -}}
{{- end -}}
