groups:
  - name: vllm-probes
    rules:
      - alert: ProbeScoresFailing
        expr: sum(rate(vllm_probes_errors_total{kind="score"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Probe scores are missing or not finite. Enforced requests that depend on them fail.
      - alert: PolicyEditNotApplied
        expr: max(vllm_probes_policy_stale) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The policy on disk is invalid or needs a restart. The server's log says which.
      - alert: ReplicasDisagreeOnPolicy
        expr: count(count by (digest) (vllm_probes_policy_info == 1)) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than one version of the policy is being served.
      - alert: AuditLinesDropped
        expr: sum(increase(vllm_probes_audit_dropped_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The audit log's disk is full or too slow.
      - alert: HandoffsFailing
        expr: sum by (route) (rate(vllm_probes_handoffs_total{outcome=~"error|local"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The server that the route {{ $labels.route }} hands off to is failing."
      - alert: PromptsLongerThanCalibrated
        expr: sum(rate(vllm_probes_long_prompts_total[30m])) / sum(rate(vllm_probes_requests_total[30m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Thresholds were set on shorter prompts than these. Calibrate on a sample of traffic.
      - alert: ProbeFiringRateDrifted  # Needs `expose_metrics: scores` in the policy.
        expr: >-
          abs(
            sum by (probe) (rate(vllm_probes_score_bucket{le=~"0|0.0"}[1h])) / sum by (probe) (rate(vllm_probes_score_count[1h]))
            - sum by (probe) (rate(vllm_probes_score_bucket{le=~"0|0.0"}[7d])) / sum by (probe) (rate(vllm_probes_score_count[7d]))
          ) > 0.1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The share of prompts that fire {{ $labels.probe }} is over 10 points from the week's."
