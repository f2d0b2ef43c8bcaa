apiVersion: v1
kind: ConfigMap
metadata:
  name: sluice
  namespace: kube-system
data:
  # Set clusterCIDR to the pod CIDR. Every node reloads this file after an edit, without a rollout.
  # See docs/configuration.md.
  config.yaml: |
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    kind: KubeProxyConfiguration
    clusterCIDR: ""
    mode: nftables
