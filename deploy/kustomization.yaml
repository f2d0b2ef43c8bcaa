apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, configmap.yaml, service.yaml, daemonset.yaml]

# 1. The API server's own address, as https://HOST:PORT. Its Service IP will not do: nothing routes
#    that on a node until sluice runs.
patches:
  - target: {kind: DaemonSet, name: sluice}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/0
        value: --master=<SET_THE_API_SERVER_URL_IN_KUSTOMIZATION_YAML>

# 2. The image that you built. See docs/install.md.
images:
  - name: sluice
    newName: localhost/sluice
    newTag: 0.1.0
