apiVersion: v1
kind: List
x: &port {port: 0x50}
items:
- apiVersion: v1
  kind: Service
  metadata: {name: "web"} # note
  spec:
    clusterIP: !!str 10.96.0.1
    ports:
    - <<: *port
      name: |-
        a
---
