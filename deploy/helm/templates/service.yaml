apiVersion: v1
kind: Service
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: sluice
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: sluice
  ports:
    - {name: drain, port: {{ include "sluice.drainPort" . }}}
