# promtool test rules alerts_test.yml
# Each test has a run that must fire and runs that look alike but must not. Values are a minute apart.
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: stalled
    interval: 1m
    input_series:
      - {series: 'trimtab_start_time_seconds{instance="stuck"}', values: 0x70}
      - {series: 'trimtab_last_step_timestamp_seconds{instance="stuck"}', values: 0+60x5 300x64}
      - {series: 'trimtab_last_step_duration_seconds{instance="stuck"}', values: 60x70}
      - {series: 'trimtab_start_time_seconds{instance="never-stepped"}', values: 0x70}
      - {series: 'trimtab_start_time_seconds{instance="healthy"}', values: 0x70}
      - {series: 'trimtab_last_step_timestamp_seconds{instance="healthy"}', values: 0+60x70}
      - {series: 'trimtab_last_step_duration_seconds{instance="healthy"}', values: 60x70}
      - {series: 'trimtab_start_time_seconds{instance="slow-steps"}', values: 0x70}
      - {series: 'trimtab_last_step_timestamp_seconds{instance="slow-steps"}', values: 0x70}
      - {series: 'trimtab_last_step_duration_seconds{instance="slow-steps"}', values: 1800x70}
    alert_rule_test:
      - {alertname: TrimtabStalled, eval_time: 14m, exp_alerts: []}
      - alertname: TrimtabStalled
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: stuck, severity: critical}
            exp_annotations:
              summary: stuck has taken no step for 20m 0s.
              description: &stalled >-
                Look in logs/ in the run folder. At cluster.timeout_s the run ends, and says what it waited for.
      - alertname: TrimtabStalled
        eval_time: 61m
        exp_alerts:
          - exp_labels: {instance: stuck, severity: critical}
            exp_annotations:
              summary: stuck has taken no step for 56m 0s.
              description: *stalled
          - exp_labels: {instance: never-stepped, severity: critical}
            exp_annotations:
              summary: never-stepped has taken no step for 1h 1m 0s.
              description: *stalled

  - name: collapse
    interval: 1m
    input_series:
      - {series: 'trimtab_collapsed{instance="collapsed"}', values: 0x9 1x10}
      - {series: 'trimtab_collapsed{instance="rolled-back"}', values: 0x20}
      - {series: 'trimtab_rollbacks{instance="rolled-back"}', values: 0x9 1x10}
      - {series: 'trimtab_collapsed{instance="resumed"}', values: 0x20}
      - {series: 'trimtab_rollbacks{instance="resumed"}', values: 2x20}
    alert_rule_test:
      - {alertname: TrimtabCollapsed, eval_time: 8m, exp_alerts: []}
      - alertname: TrimtabCollapsed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: collapsed, severity: critical}
            exp_annotations:
              summary: Training has collapsed on collapsed.
              description: &collapsed >-
                The run's warnings say what fell. Unless it rolled back, resume from a checkpoint at a lower rate.
          - exp_labels: {instance: rolled-back, severity: critical}
            exp_annotations:
              summary: Training has collapsed on rolled-back.
              description: *collapsed

  - name: watchdog
    interval: 1m
    input_series:
      - {series: 'trimtab_alarm{instance="hot",level="warning",cause="the entropy has tripled"}', values: _x9 1x20}
      - {series: 'trimtab_alarm{instance="calm",level="warning"}', values: 0x30}
      - {series: 'trimtab_plateau{instance="done",kind="solved"}', values: 0x9 1x20}
      - {series: 'trimtab_plateau{instance="paused",kind="stalled"}', values: 0x9 1x5 0x15}
    alert_rule_test:
      - {alertname: TrimtabWarned, eval_time: 5m, exp_alerts: []}
      - alertname: TrimtabWarned
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: hot, level: warning, cause: the entropy has tripled, severity: warning}
            exp_annotations:
              summary: "The watchdog warns of hot: the entropy has tripled."
              description: Read the latest samples. If they have got worse, resume from a checkpoint at a lower rate.
      - alertname: TrimtabStoppedLearning
        eval_time: 28m
        exp_alerts:
          - exp_labels: {instance: done, kind: solved, severity: warning}
            exp_annotations:
              summary: "done has stopped learning: it is solved."
              description: End the run, or set train.stop_after_plateau_steps in its job.

  - name: losing reward
    interval: 1m
    input_series:
      - {series: 'trimtab_run_reward_gain{instance="losing"}', values: 0.5-0.01x40}
      - {series: 'trimtab_run_reward_gain_error{instance="losing"}', values: 0.01+0.001x40}
      - {series: 'trimtab_run_reward_gain_steps{instance="losing"}', values: 10+1x40}
      - {series: 'trimtab_run_reward_gain{instance="noisy"}', values: 0.5-0.01x40}
      - {series: 'trimtab_run_reward_gain_error{instance="noisy"}', values: 0.1+0.01x40}
      - {series: 'trimtab_run_reward_gain_steps{instance="noisy"}', values: 10+1x40}
      - {series: 'trimtab_run_reward_gain{instance="rolled-back"}', values: 0.5x19 0.2x20}
      - {series: 'trimtab_run_reward_gain_error{instance="rolled-back"}', values: 0.01+0.001x40}
      - {series: 'trimtab_run_reward_gain_steps{instance="rolled-back"}', values: 10+1x19 5+2x20}
      - {series: 'trimtab_run_reward_gain{instance="corrected"}', values: 0.5x19 0.6x4 0.45x15}
      - {series: 'trimtab_run_reward_gain_error{instance="corrected"}', values: 0.05x19 0.1x4 0.051x15}
      - {series: 'trimtab_run_reward_gain_steps{instance="corrected"}', values: 10+1x40}
    alert_rule_test:
      - alertname: TrimtabLosingReward
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: losing, severity: warning}
            exp_annotations:
              summary: The measured gain of losing was -0.300 over 30 minutes.
              description: The updates are making the model worse. Lower the learning rate.

  - name: ESS collapse
    interval: 1m
    input_series:
      - {series: 'trimtab_ess_ratio{instance="collapsed",per="token"}', values: 0.9x10 0.2x20}
      - {series: 'trimtab_ess_ratio{instance="recovered",per="token"}', values: 0.9x17 0.1 0.2 0.9x10}
      - {series: 'trimtab_ess_ratio{instance="recovered",per="sequence"}', values: 0.1x30}
    alert_rule_test:
      - {alertname: TrimtabEssCollapse, eval_time: 12m, exp_alerts: []}
      - alertname: TrimtabEssCollapse
        eval_time: 21m
        exp_alerts:
          - exp_labels: {instance: collapsed, per: token, severity: critical}
            exp_annotations:
              summary: collapsed trains at an ESS of 0.20.
              description: >-
                Lower the staleness limit or the learning rate. If lag is low too, sampler and trainer disagree.

  - name: starved role
    interval: 1m
    input_series:
      - {series: 'trimtab_slot_seconds_total{instance="few-samplers",state="starved"}', values: 0+45x30}
      - {series: 'trimtab_slot_seconds_total{instance="few-samplers",state="training"}', values: 0+15x30}
      - {series: 'trimtab_slot_seconds_total{instance="few-samplers",state="blocked"}', values: 0x30}
      - {series: 'trimtab_slot_seconds_total{instance="few-samplers",state="generating"}', values: 0+420x30}
      - {series: 'trimtab_slot_seconds_total{instance="few-trainers",state="starved"}', values: 0+6x30}
      - {series: 'trimtab_slot_seconds_total{instance="few-trainers",state="training"}', values: 0+54x30}
      - {series: 'trimtab_slot_seconds_total{instance="few-trainers",state="blocked"}', values: 0+36x30}
      - {series: 'trimtab_slot_seconds_total{instance="few-trainers",state="generating"}', values: 0+24x30}
    alert_rule_test:
      - {alertname: TrimtabRoleStarved, eval_time: 10m, exp_alerts: []}
      - alertname: TrimtabRoleStarved
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: few-samplers, role: trainer, severity: warning}
            exp_annotations:
              summary: The trainers of few-samplers have no batch 75% of the time.
              description: Let the policy move trainers, lend them or raise the staleness limit.
          - exp_labels: {instance: few-trainers, role: sampler, severity: warning}
            exp_annotations:
              summary: The samplers of few-trainers have no work 60% of the time.
              description: Let the policy add trainers or raise the staleness limit.

  - name: thrashing
    interval: 1m
    input_series:
      - {series: 'trimtab_knob_changes_total{instance="a",knob="trainers",direction="up"}', values: 0x4 1x7 2x7 3x9}
      - {series: 'trimtab_knob_changes_total{instance="a",knob="trainers",direction="down"}', values: 0x8 1x7 2x7 3x5}
      - {series: 'trimtab_knob_changes_total{instance="a",knob="batch_groups",direction="up"}', values: 0x4 2x7 4x17}
      - {series: 'trimtab_knob_changes_total{instance="a",knob="batch_groups",direction="down"}', values: 0x8 2x7 4x13}
      - {series: 'trimtab_knob_changes_total{instance="b",knob="trainers",direction="up"}', values: 0x30}
      - {series: 'trimtab_knob_changes_total{instance="b",knob="trainers",direction="down"}', values: 0+1x30}
      - {series: 'trimtab_knob_changes_total{instance="b",knob="concurrency",direction="up"}', values: 0x18 1+1x11}
      - {series: 'trimtab_knob_changes_total{instance="b",knob="concurrency",direction="down"}', values: 0x18 1+1x11}
    alert_rule_test:
      - {alertname: TrimtabThrashing, eval_time: 20m, exp_alerts: []}
      - alertname: TrimtabThrashing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, knob: trainers, severity: warning}
            exp_annotations:
              summary: a keeps moving trainers up and down.
              description: &thrashing >-
                Raise guards.change_cost_steps in the run's policy.toml, or pin the knob.
          - exp_labels: {instance: b, knob: concurrency, severity: warning}
            exp_annotations:
              summary: b keeps moving concurrency up and down.
              description: *thrashing

  - name: failing rewards
    interval: 1m
    input_series:
      - {series: 'trimtab_groups_failed_total{instance="failing"}', values: 0+20x30}
      - {series: 'trimtab_groups_trained_total{instance="failing"}', values: 0+80x30}
      - {series: 'trimtab_groups_failed_total{instance="rarely"}', values: 0+1x30}
      - {series: 'trimtab_groups_trained_total{instance="rarely"}', values: 0+99x30}
      - {series: 'trimtab_groups_failed_total{instance="starting"}', values: 0x30}
      - {series: 'trimtab_groups_trained_total{instance="starting"}', values: 0x30}
    alert_rule_test:
      - {alertname: TrimtabRewardsFailing, eval_time: 3m, exp_alerts: []}
      - alertname: TrimtabRewardsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: failing, severity: warning}
            exp_annotations:
              summary: 20% of the groups of failing can't be scored.
              description: Look in logs/rewards.log in the run folder.
