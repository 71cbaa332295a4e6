# Alert rules for evenkeel, scraped as the job "evenkeel".
# Test them with: promtool test rules alerts_test.yml
groups:
  - name: evenkeel
    rules:
      - alert: EvenkeelDown
        expr: up{job="evenkeel"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: EvenkeelPoolDown
        expr: evenkeel_backends{state="up"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Pool {{ $labels.pool }} has no usable backend"

      - alert: EvenkeelBackendDown
        # An ejected backend comes back for a trial now and then, so look at a window.
        expr: avg_over_time(evenkeel_backend_up[5m]) < 0.5 and evenkeel_backend_up
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Backend {{ $labels.backend }} of pool {{ $labels.pool }} is down"

      - alert: EvenkeelManyErrors
        expr: |
          sum without (route, code) (rate(evenkeel_requests_total{code=~"5.."}[5m]))
            / sum without (route, code) (rate(evenkeel_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Frontend {{ $labels.frontend }} answers {{ $value | humanizePercentage }} of requests with 5xx"

      - alert: EvenkeelOverloaded
        expr: |
          sum without (frontend, reason)
            (rate(evenkeel_failures_total{reason=~"queue_full|queue_timeout|shed"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} is refusing work for want of capacity"

      - alert: EvenkeelOutOfResources
        expr: |
          sum without (frontend, pool, reason)
            (rate(evenkeel_failures_total{reason="local_resources"}[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has run out of descriptors, ports or memory"

      - alert: EvenkeelReloadFailed
        expr: evenkeel_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its file, and would not start with it"

      - alert: EvenkeelCertificateExpiring
        expr: evenkeel_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.certificate }} expires within 14 days"

      - alert: EvenkeelLogLinesDropped
        expr: rate(evenkeel_log_lines_dropped_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is dropping lines of its {{ $labels.log }} log"
