apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  clusterIP: 10.96.0.80
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
---
# Answers with its name and logs its clients. On SIGTERM it stops listening at once, and finishes
# the requests that it has accepted.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: web
          image: localhost/busybox:test
          command:
            - sh
            - -c
            - |
              hostname >/index.html
              httpd -f -v -p 0.0.0.0:8080 &
              trap 'kill $!' TERM
              wait
              while pidof httpd >/dev/null; do sleep 1; done
          readinessProbe:
            tcpSocket: {port: 8080}
            periodSeconds: 2
            timeoutSeconds: 10
          lifecycle:
            preStop:
              httpGet: {port: 10266, path: /drain}
---
# Logs one line for each connection, and never retries one: the server's name, or the error.
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 3600
  terminationGracePeriodSeconds: 0
  initContainers:
    - name: first-answer
      image: localhost/busybox:test
      command: [timeout, "600", sh, -c, "until wget -q -O - http://10.96.0.80; do sleep 1; done"]
  containers:
    - name: client
      image: localhost/busybox:test
      command:
        - sh
        - -c
        - |
          for _ in $(seq 50000); do
            answer=$(timeout 10 wget -q -O - http://10.96.0.80 2>&1) || answer="failed: $answer"
            echo "$answer"
            usleep 50000
          done
---
# A shell on the node, since sluice's image has none.
apiVersion: v1
kind: Pod
metadata: {name: shell}
spec:
  hostNetwork: true
  hostPID: true
  terminationGracePeriodSeconds: 0
  containers:
    - {name: shell, image: "localhost/busybox:test"}
