groups:
  - name: sluice
    rules:
      - alert: SluiceWatchStale
        expr: sluice_watch_stale_seconds{job="sluice"} > 120
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot watch the API server, and may be routing to outdated endpoints."
      - alert: SluiceRulesStale
        expr: kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="sluice"} > kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="sluice"} + 30
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Changes to Services are waiting, and have not been written to the kernel of {{ $labels.node }}."
      - alert: SluiceSyncsFailing
        expr: rate(kubeproxy_sync_proxy_rules_nftables_sync_failures_total{job="sluice"}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The kernel of {{ $labels.node }} keeps refusing sluice's rules."
      - alert: SluiceRulesRepaired
        expr: increase(sluice_repairs_total{job="sluice"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Another program changed sluice's rules on {{ $labels.node }}. sluice's log names the program."
      - alert: SluiceLoadBalancerBroken
        expr: increase(sluice_load_balancer_episodes_total{job="sluice"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A load balancer keeps sending traffic despite a failing health check port on {{ $labels.node }}. See the {{ $labels.reason }} Event."
      - alert: SluiceObjectsWithProblems
        expr: max by (reason) (sluice_objects_with_problems{job="sluice"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "sluice cannot apply all or part of an object. See the {{ $labels.reason }} Event."
      - alert: SluiceEndpointsEjected
        expr: max by (cause) (max_over_time(sluice_failover_ejected_endpoints{job="sluice"}[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Endpoints that Kubernetes lists as serving keep failing ({{ $labels.cause }}). See the EndpointEjected Events, or run `sluice status`."
