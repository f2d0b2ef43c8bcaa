apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, configmap.yaml, service.yaml, daemonset.yaml]

# 1. Set the API server's address, as https://HOST:PORT. The ClusterIP of the `kubernetes` Service
#    does not work, because nothing routes it on a node until sluice runs.
patches:
  - target: {kind: DaemonSet, name: sluice}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/0
        value: --master=<SET_THE_API_SERVER_URL_IN_KUSTOMIZATION_YAML>

# 2. Set the image that you built. See docs/install.md.
images:
  - name: sluice
    newName: localhost/sluice
    newTag: 0.1.0
