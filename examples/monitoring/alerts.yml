# The windows suit steps of seconds to a few minutes. After an edit: promtool test rules alerts_test.yml
groups:
  - name: trimtab
    rules:
      # A run whose steps are slow gets five steps' time. The first step gets an hour, as a large model loads slowly.
      - alert: TrimtabStalled
        expr: |
          time() - (trimtab_last_step_timestamp_seconds or trimtab_start_time_seconds) > 15 * 60
          unless time() - trimtab_last_step_timestamp_seconds < 5 * trimtab_last_step_duration_seconds
          unless (time() - trimtab_start_time_seconds < 60 * 60 unless trimtab_last_step_timestamp_seconds)
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has taken no step for {{ $value | humanizeDuration }}."
          description: Look in logs/ in the run folder. At cluster.timeout_s the run ends, and says what it waited for.

      # The controller halves the staleness limit at a collapse, so this fires only if ESS stays low.
      - alert: TrimtabEssCollapse
        expr: avg_over_time(trimtab_ess_ratio{per="token"}[5m]) < 0.5
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} trains at an ESS of {{ $value | printf "%.2f" }}.'
          description: Lower the staleness limit or the learning rate. If lag is low too, sampler and trainer disagree.

      - alert: TrimtabCollapsed
        expr: trimtab_collapsed == 1 or increase(trimtab_rollbacks[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "Training has collapsed on {{ $labels.instance }}."
          description: The run's warnings say what fell. Unless it rolled back, resume from a checkpoint at a lower rate.

      - alert: TrimtabWarned
        expr: trimtab_alarm{level="warning"} == 1
        labels:
          severity: warning
        annotations:
          summary: "The watchdog warns of {{ $labels.instance }}: {{ $labels.cause }}."
          description: Read the latest samples. If they have got worse, resume from a checkpoint at a lower rate.

      - alert: TrimtabStoppedLearning
        expr: trimtab_plateau == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has stopped learning: it is {{ $labels.kind }}."
          description: End the run, or set train.stop_after_plateau_steps in its job.

      # The steps' errors are independent, so the variance of the sum's change is the change of its variance.
      # A rollback lowers the sum too, but it also lowers the count of steps. After a gap, the sum's error falls for a
      # while as the rewards correct the sum, and that is no loss either.
      - alert: TrimtabLosingReward
        expr: |
          trimtab_run_reward_gain - trimtab_run_reward_gain offset 30m
            < -4 * sqrt(trimtab_run_reward_gain_error ^ 2 - (trimtab_run_reward_gain_error offset 30m) ^ 2)
          unless resets(trimtab_run_reward_gain_steps[31m]) > 0
          unless resets(trimtab_run_reward_gain_error[31m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'The measured gain of {{ $labels.instance }} was {{ $value | printf "%.3f" }} over 30 minutes.'
          description: The updates are making the model worse. Lower the learning rate.

      - alert: TrimtabRoleStarved
        expr: |
          rate(trimtab_slot_seconds_total{state="starved"}[15m])
            / ignoring (state) sum without (state) (rate(trimtab_slot_seconds_total{state=~"starved|training"}[15m]))
            > 0.5
        for: 15m
        labels:
          severity: warning
          role: trainer
        annotations:
          summary: "The trainers of {{ $labels.instance }} have no batch {{ $value | humanizePercentage }} of the time."
          description: Let the policy move trainers, lend them or raise the staleness limit.

      - alert: TrimtabRoleStarved
        expr: |
          rate(trimtab_slot_seconds_total{state="blocked"}[15m])
            / ignoring (state) sum without (state) (rate(trimtab_slot_seconds_total{state=~"blocked|generating"}[15m]))
            > 0.5
        for: 15m
        labels:
          severity: warning
          role: sampler
        annotations:
          summary: "The samplers of {{ $labels.instance }} have no work {{ $value | humanizePercentage }} of the time."
          description: Let the policy add trainers or raise the staleness limit.

      # Many changes one way are the controller following a drift. Thrashing is going both ways.
      # Only a role move stops the trainers, so the other knobs are allowed more.
      - alert: TrimtabThrashing
        expr: |
          min without (direction) (increase(trimtab_knob_changes_total{knob="trainers"}[30m])) > 2.5
          or min without (direction) (increase(trimtab_knob_changes_total{knob!="learning_rate"}[30m])) > 9.5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps moving {{ $labels.knob }} up and down."
          description: Raise guards.change_cost_steps in the run's policy.toml, or pin the knob.

      - alert: TrimtabRewardsFailing
        expr: |
          rate(trimtab_groups_failed_total[10m])
            / (rate(trimtab_groups_failed_total[10m]) + rate(trimtab_groups_trained_total[10m]))
            > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the groups of {{ $labels.instance }} can't be scored."
          description: Look in logs/rewards.log in the run folder.
