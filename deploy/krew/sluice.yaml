# The krew manifest of `kubectl sluice`. deploy/krew/manifest fills in the values between at signs.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: sluice
spec:
  version: "@VERSION@"
  homepage: "@HOMEPAGE@"
  shortDescription: Check and inspect sluice, a Service proxy
  description: |
    sluice is a replacement for kube-proxy. `kubectl sluice preflight` shows what
    would differ after a move to it, and changes nothing. Afterwards `status`,
    `explain` and `doctor` ask sluice on every node, and fold equal answers.
  platforms:
    - selector:
        matchLabels: {os: linux, arch: amd64}
      uri: "@HOMEPAGE@/releases/download/@VERSION@/kubectl-sluice-linux-amd64.tar.gz"
      sha256: "@kubectl-sluice-linux-amd64.tar.gz@"
      bin: kubectl-sluice
    - selector:
        matchLabels: {os: linux, arch: arm64}
      uri: "@HOMEPAGE@/releases/download/@VERSION@/kubectl-sluice-linux-arm64.tar.gz"
      sha256: "@kubectl-sluice-linux-arm64.tar.gz@"
      bin: kubectl-sluice
    - selector:
        matchLabels: {os: darwin, arch: amd64}
      uri: "@HOMEPAGE@/releases/download/@VERSION@/kubectl-sluice-darwin-amd64.tar.gz"
      sha256: "@kubectl-sluice-darwin-amd64.tar.gz@"
      bin: kubectl-sluice
    - selector:
        matchLabels: {os: darwin, arch: arm64}
      uri: "@HOMEPAGE@/releases/download/@VERSION@/kubectl-sluice-darwin-arm64.tar.gz"
      sha256: "@kubectl-sluice-darwin-arm64.tar.gz@"
      bin: kubectl-sluice
    - selector:
        matchLabels: {os: windows, arch: amd64}
      uri: "@HOMEPAGE@/releases/download/@VERSION@/kubectl-sluice-windows-amd64.tar.gz"
      sha256: "@kubectl-sluice-windows-amd64.tar.gz@"
      bin: kubectl-sluice.exe
