"""The names and help texts of the metrics that come straight from a step's readings. Names omit `trimtab_`."""

from collections.abc import Mapping
from typing import NamedTuple

from trimtab.scheduling.slot_clock import STATES

KL_LAGS = ("0", "1", "2", "4", "8", "16", "32")


class Family(NamedTuple):
    name: str
    help: str
    sources: Mapping[str, str]
    """For each value of the label, the name of the reading that feeds the metric."""
    label: str | None = None


def _single(name: str, reading: str, help: str) -> Family:
    return Family(name, help, {"": reading})


def _by(label: str, name: str, help: str, **sources: str) -> Family:
    return Family(name, help, sources, label)


def _knob(name: str, wanted: str, actual: str, help: str) -> Family:
    return _by("kind", f"knob_{name}", help, wanted=wanted, actual=actual)


GAUGES = (
    _single("step", "step", "The last step; it goes back after a recovery from a checkpoint"),
    _single("last_step_duration_seconds", "interval_s", "How long the last step took"),
    _single("progress_ratio", "share", "The share of the run that is done"),
    _single("remaining_seconds", "remaining_s", "The time left, at the pace so far"),
    _by(
        "source",
        "goodput_steps_per_second",
        "Learning progress, in noise-free steps a second",
        predicted="predicted_goodput",
        measured="measured_goodput",
    ),
    _by("role", "slots", "Slots by role", trainer="trainers", sampler="samplers"),
    _knob("trainers", "wanted_trainers", "trainers", "Slots that train; the two differ during a role move"),
    _knob("batch_groups", "batch_groups", "groups", "The batch size, and the groups in the last step"),
    _knob("max_staleness_versions", "max_staleness", "staleness_max", "The limit, and the last step's highest lag"),
    _knob("concurrency_rollouts", "concurrency", "decode/sequences", "A sampler's seats, and how many were taken"),
    _knob("lending", "lending", "lent", "Whether trainers may sample, and whether they did in the last step"),
    _single("learning_rate", "learning_rate", "The learning rate of the last step"),
    _by(
        "split",
        "reward_mean",
        "The mean reward of the last step, and of the last evaluation",
        train="reward_mean",
        eval="eval_reward_mean",
    ),
    _single("reward_delay_seconds", "reward_s", "The mean time from a group's last token until it was scored"),
    _by("per", "ess_ratio", "Effective sample size of the untruncated weights", token="ess", sequence="sequence_ess"),
    _single("gradient_noise_scale_groups", "noise_scale_groups", "The batch at which noise and signal are equal"),
    _single("gradient_noise_is_lower_bound", "noise_is_lower_bound", "1 if the gradient is too faint to measure"),
    _single("entropy_nats", "entropy", "The sampler's entropy, for each token"),
    _single("kl_nats", "kl", "The KL divergence from the sampler to the trainer, for each token"),
    _by("lag", "kl_by_lag_nats", "The same, by the token's lag", **{lag: f"kl_by_lag/{lag}" for lag in KL_LAGS}),
    _by(
        "cause",
        "clipped_tokens_ratio",
        "The share of tokens that were outside the trust region, or had their importance weight truncated",
        masked="masked_share",
        truncated="truncated_share",
    ),
    _single("reward_trend", "reward_trend", "The change in the reward for each step, over the last 30 steps"),
    _single("reward_gain", "reward_gain", "The measured rise in the expected reward for the last step"),
    _single("reward_gain_error", "reward_gain_error", "The standard error of that rise"),
    _single("run_reward_gain", "reward_gain_sum", "The measured gain, summed over the run; a rollback takes it back"),
    _single("run_reward_gain_error", "reward_gain_sum_error", "The standard error of that sum"),
    _single("run_reward_gain_steps", "reward_gain_steps", "The steps in that sum that had a measured gain"),
    _single("run_reward_gain_bridged", "reward_gain_bridged", "The part of that sum that the training reward showed"),
    _single("kl_from_start_nats", "kl_from_start", "The KL divergence from the starting model, for each token"),
    _single("cut_off_ratio", "cut_off_share", "The share of the last step's responses that reached max_tokens"),
    _by("kind", "plateau", "1 while the run has stopped learning", stalled="plateau/stalled", solved="plateau/solved"),
    _single("collapsed", "collapsed", "1 while the reward or the entropy has collapsed"),
    _single("rollbacks", "rollbacks", "The collapses that the run has undone"),
    _single("gradient_norm", "grad_norm", "The gradient's norm, before clipping"),
    _by("stage", "weight_sync_seconds", "Each role's pause for weight sync", publish="publish_s", load="load_s"),
    _single("kv_cache_usage_ratio", "decode/kv_usage", "The mean share of a working sampler's KV cache in use"),
    _single("kv_cache_capacity_tokens", "kv_capacity_tokens", "The size of one sampler's KV cache"),
    _by(
        "source",
        "decode_mean_latency_seconds",
        "The measured time of an engine step, with prefill, and the fitted time at the same load, without",
        measured="decode/latency_s",
        fitted="decode/fitted_latency_s",
    ),
    _single("latency_curve_base_seconds", "latency_curve/base_s", "The fitted time of an empty engine step"),
    _single("latency_curve_per_sequence_seconds", "latency_curve/per_sequence_s", "Time added per running sequence"),
    _single("latency_curve_per_kv_token_seconds", "latency_curve/per_kv_token_s", "Time added per cached token"),
    _single("latency_curve_knee_sequences", "latency_curve/knee_sequences", "Where decoding gets compute-bound"),
    _single("latency_curve_past_knee_seconds", "latency_curve/past_knee_s", "Time added per sequence past the knee"),
    _single("ledger_issued_groups", "ledger/issued", "Groups issued, according to the ledger"),
    _by(
        "state",
        "ledger_groups",
        "Issued groups by state; the states sum to the groups issued",
        **{state: f"ledger/{state}" for state in ("trained", "dropped", "failed", "outstanding")},
    ),
)

NEVER_HELD = ("reward_gain", "reward_gain_error", "reward_gain_sum", "reward_gain_sum_error", "reward_gain_bridged")
"""The readings whose gauges are absent after a step that lacks them, since an earlier step's would mislead."""

ENVIRONMENT_GAUGES = (
    _knob("episodes", "episodes", "peak_episodes", "The episodes that may be in flight, and the last step's peak"),
    _by("kind", "episode_turns", "The model's replies in an episode", mean="turns_mean", max="turns_max"),
    _single("episode_segments_mean", "segments_mean", "The sequences that an episode is trained as"),
    _single("episodes_forked_share", "forked_share", "The share of episodes with more than one"),
    _by(
        "kind",
        "environment_wait_seconds",
        "How long an episode waited for its environment in all",
        mean="environment_wait_s",
        max="environment_wait_max_s",
    ),
    _single(
        "observation_tokens_mean", "observation_tokens_mean", "The tokens that the environment added to an episode"
    ),
)

SUMS = (
    _single("tool_calls_total", "tool_calls", "Tool calls in the episodes trained on"),
    _single("tool_errors_total", "tool_errors", "Those that were malformed, or raised"),
    _single("episode_limit_seconds_total", "episode_limit_s", "Time that seats stood empty for lack of episodes"),
    _by("state", "slot_seconds_total", "Slot time by state", **{state: f"slot_s/{state}" for state in STATES}),
    _single("deadline_wait_seconds_total", "deadline_wait_s", "Time that a full batch waited for a due group"),
    _single("generated_tokens_total", "decode/generated_tokens", "Tokens that the samplers generated"),
    _single("prefill_tokens_total", "decode/prefill_tokens", "Tokens that the samplers prefilled"),
    _single("computed_tokens_total", "computed_tokens", "Prompt and response tokens that the trainers computed on"),
    _single("groups_trained_total", "groups", "Groups trained on"),
    _single("groups_skipped_total", "skipped_groups", "Trained groups whose rewards were all equal"),
)
"""Counters whose reading is the amount added by one step."""

TOTALS = (
    _single("groups_issued_total", "ledger/issued", "Groups admitted"),
    _single("groups_dropped_total", "ledger/dropped", "Groups given up or restarted"),
    _single("groups_failed_total", "ledger/failed", "Groups that could not be scored"),
    _single("prompts_passed_over_total", "ledger/passed_over", "Prompts skipped for their history of equal rewards"),
    _single("role_moves_total", "role_moves", "Changes of the split between trainers and samplers"),
    _single("worker_faults_total", "faults", "Workers lost"),
)
"""Counters whose reading is the run's total so far, which a recovery from a checkpoint can set back."""

NAMED_BY_THE_JOB = (
    ("named_reward_mean", "rewards/", "The last step's mean of each named reward and logged metric"),
    ("loss_metric_mean", "loss_metrics/", "The last step's mean of each metric of the loss, such as reference_kl"),
    ("evaluation", "eval/", "The last evaluation's step, and each set's scores and what they left out"),
)
"""Gauges with a series for each reading that has a prefix, as their name, that prefix and their help."""
