# The pods have one port and one Service. Only the label `role` makes a pod an endpoint.
apiVersion: v1
kind: Service
metadata: {name: edge}
spec:
  clusterIP: 10.96.0.81
  selector: {role: edge}
  ports: [{port: 80, targetPort: 8081}]
---
apiVersion: v1
kind: Pod
metadata:
  name: on-host
  labels: {role: edge}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 330
  containers:
    - name: edge
      image: localhost/busybox:test
      command: [sh, -c, "echo on-host >/index.html; trap exit TERM; httpd -f -p 0.0.0.0:8081 & wait"]
      lifecycle:
        preStop:
          httpGet: {host: 127.0.0.1, port: 10266, path: "/drain?port=8081&timeout=5m"}
---
apiVersion: v1
kind: Pod
metadata: {name: off-host}
spec:
  containers:
    - name: edge
      image: localhost/busybox:test
      command: [sh, -c, "echo off-host >/index.html; trap exit TERM; httpd -f -p 0.0.0.0:8081 & wait"]
---
# The control, whose hook has no `host`.
apiVersion: v1
kind: Pod
metadata: {name: no-host-field}
spec:
  hostNetwork: true
  containers:
    - name: edge
      image: localhost/busybox:test
      command: [sh, -c, "trap exit TERM; sleep 1d & wait"]
      lifecycle:
        preStop:
          httpGet: {port: 10266, path: "/drain?port=8082&settle=0s"}
