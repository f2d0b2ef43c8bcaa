# kubeadm's Corefile, less the forwarder and the options that conda-forge's CoreDNS does not know.
data:
  Corefile: |
    .:53 {
        errors
        health {
            lameduck 5s
        }
        ready
        kubernetes cluster.local in-addr.arpa ip6.arpa
        cache 30
    }
