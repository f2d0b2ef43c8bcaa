apiVersion: v1
kind: Service
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  labels: {{ include "sluice.labels" (list .) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: sluice
  ports:
    - {name: drain, port: {{ include "sluice.drainPort" . }}}
