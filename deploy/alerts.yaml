# Prometheus rules for a server's metrics port. List this file under `rule_files`.
groups:
  - name: boxsieve
    rules:
      - alert: BoxsieveBusy
        # A process is one instance of a model, and its stages add up to the time that it works.
        expr: avg without (process) (sum without (stage) (rate(boxsieve_stage_seconds_total[5m]))) > 0.8
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is nearly always busy: add replicas, or see its time by stage"
      - alert: BoxsieveOverloaded
        expr: rate(nv_inference_request_failure{reason="REJECTED"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} turns requests away, since its queue is full or too slow: add replicas"
      - alert: BoxsieveFailing
        expr: increase(boxsieve_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} fails sound requests: memory is short, or the GPU is at fault"
