groups:
  - name: sluice
    rules:
      - alert: SluiceWatchStale
        expr: sluice_watch_stale_seconds{job="sluice"} > 120
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot follow the API server, and routes by old news."
      - alert: SluiceRulesStale
        expr: kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="sluice"} > kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="sluice"} + 30
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Changes do not reach the kernel of {{ $labels.node }}."
      - alert: SluiceSyncsFailing
        expr: rate(kubeproxy_sync_proxy_rules_nftables_sync_failures_total{job="sluice"}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The kernel of {{ $labels.node }} keeps refusing the rules."
      - alert: SluiceRulesRepaired
        expr: increase(sluice_repairs_total{job="sluice"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Another program changed the rules on {{ $labels.node }}. The log names it."
      - alert: SluiceLoadBalancerBroken
        expr: increase(sluice_load_balancer_episodes_total{job="sluice"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A load balancer ignores a health port of {{ $labels.node }}. See the {{ $labels.reason }} Event."
      - alert: SluiceObjectsWithProblems
        expr: max by (reason) (sluice_objects_with_problems{job="sluice"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "An object is not in force as written. See the {{ $labels.reason }} Event."
