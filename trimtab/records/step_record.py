"""The record of one step, which is a line of `steps.jsonl`. Every writer and reader of a step shares this class.

To add a field, declare it here with the default None, and set it where it is measured: in `scheduling/recording.py`
if it comes from the observation, or else in a stop rule's `add_to`. A number then reaches the file and the trackers.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, Any

from pydantic import BaseModel, Field, PlainValidator

from controller.knobs import Knobs
from controller.observation import DecodeReading
from trimtab.records.record import LARGEST, OR_NAN, Amount, Count, Entry, Number, Record

EMPTY: Mapping[Any, Any] = MappingProxyType({})


class _StoredDecode(BaseModel):
    steps: Annotated[float, Field(ge=1, lt=LARGEST)]
    sequences: Amount
    kv_tokens: Amount
    prefill_tokens: Amount = 0.0
    seconds: Amount


def _decode_reading(stored: Any) -> DecodeReading:
    return DecodeReading(**vars(_StoredDecode.model_validate(stored)))


Decode = Annotated[DecodeReading, PlainValidator(_decode_reading)]


class StepRecord(Record):
    """None means not measured, and is never zero. Every release has written the fields that have no default.

    A name that ends in `_s` is in seconds, and one that ends in `share` runs from 0 to 1.
    """

    # Where the run is.
    step: Count
    """The step's number, from 1."""
    time_s: Amount
    """When the step ended, counted from when the workers were ready."""
    interval_s: float
    """The time since the last step ended."""
    share: float | None = None
    """How much of the run is done."""
    remaining_s: float | None = None
    """The time that is left, at the pace so far."""

    # The settings that the step ran with.
    trainers: Count
    """The slots that trained."""
    samplers: Count
    """The slots that only sampled."""
    wanted_trainers: Count
    """The controller's choice of `trainers`, which differs from it during a role move."""
    batch_groups: Count
    """The batch size, in groups. A group is all the rollouts of one prompt."""
    max_staleness: Count
    """The staleness limit, in steps."""
    concurrency: Count
    """The rollouts that a sampler may run at once."""
    lending: Count
    """1 if trainer slots may sample while they wait for a batch."""
    learning_rate: Amount
    """The rate that the step used, with the controller's scale and the schedule's."""
    schedule_scale: float | None = None
    """The factor that a warm-up or a decay put on that rate."""
    reward_workers: int | None = None
    """How many groups can be scored at once, if there is a limit."""
    kv_capacity_tokens: int | None = None
    """The tokens that fit in a sampler's KV cache."""

    # The batch.
    groups: Count
    """The groups that the step took, which can be more than `batch_groups`."""
    skipped_groups: Count
    """Those whose rewards were all equal. Even if replaced, they count in `groups`, `reward_mean` and `max_groups`."""
    taught_groups: Count | None = None
    """Those whose advantages gave the update a gradient. `groups_with_gradient` also serves records that lack it."""
    prompt_ids: Sequence[int] = ()
    """Each group's row in the data, from 0."""
    prompt_tokens_mean: float
    """The mean length of a prompt."""
    response_tokens_mean: Amount | None = None
    """The mean length of a response. Lengths count only generated tokens, and no observations."""
    response_tokens: Sequence[Sequence[int]]
    """For each group, the length of each response. It is empty if a user's loop doesn't give them."""
    cut_off_share: float | None = None
    """The responses that reached `max_tokens`."""
    staleness_mean: Amount
    """The groups' mean lag: the steps taken since the weights that sampled a group's first token."""
    staleness_max: Amount
    """Their highest lag."""
    staleness_counts: Sequence[int] = ()
    """The number of groups at each lag, from 0."""

    # What the step learnt.
    reward_mean: Number | None = None
    """The mean training reward."""
    reward_gain: Number | None = None
    """The measured rise in the expected reward for one step. Its sum over a run estimates the run's whole gain."""
    reward_gain_error: Amount | None = None
    """The standard error of that. The steps' errors are independent."""
    drift_loss: float | None = None
    """The reward that the steps since this batch was sampled lost by going too far. It is part of their gain."""
    rewards: Mapping[str, Entry] = EMPTY
    """The mean of each reward before its weight, of each logged metric, and of each source as `source/NAME`.

    With several rewards, the keys of a dict that one returns get its name in front.
    """
    loss_metrics: Mapping[str, Entry] = EMPTY
    """The mean of each metric of the loss."""
    updated: bool | None = None
    """Whether the optimizer's update was applied."""
    grad_norm: float | None = None
    """The gradient's norm, before clipping."""
    logprob_gap: float | None = None
    """The mean absolute difference between the sampler's and the trainer's log-probabilities, in nats a token."""
    ess: Amount | None = None
    """The effective sample size (ESS) of the tokens' importance weights, as a share: 1 is on-policy."""
    sequence_ess: Amount | None = None
    """The same for the weights of whole responses."""
    ess_by_lag: Mapping[Count, tuple[Count, Annotated[Amount, OR_NAN]]] = EMPTY
    """For each token lag, the number of tokens and their ESS."""
    entropy: Number | None = None
    """The sampler's entropy, in nats a token."""
    kl: Number | None = None
    """The KL divergence from the sampler to the trainer, in nats a token."""
    kl_by_lag: Mapping[int, tuple[int, Entry]] = EMPTY
    """For each token lag, the number of tokens and their KL divergence."""
    kl_from_start: float | None = None
    """How far the model has moved: the KL divergence from the starting weights to those after this step, in nats a
    token, on the run's first responses. It is measured now and then, and in the last step."""
    update_kl: tuple[float, float | None] | None = None
    """The KL of this step's own update, if a user's loop measures it, and what rounding gives for no update."""
    masked_share: Amount | None = None
    """The tokens that had left the trust region."""
    truncated_share: Amount | None = None
    """The tokens whose importance weight was truncated."""
    noise_signal: float | None = None
    """This step's unbiased estimate of the true gradient's squared norm. It can be negative."""
    noise_variance: float | None = None
    """This step's unbiased estimate of the total variance of one group's gradient."""

    # The held-out score, in the first step after an evaluation has ended.
    eval_reward_mean: float | None = None
    """The mean held-out reward."""
    eval: Mapping[str, bool | int | float | None] = EMPTY
    """The evaluation's step, counts and scores, under names such as `gsm8k/pass@4`."""

    # What the controller estimates over many steps.
    noise_scale_groups: Number | None = None
    """The gradient noise scale: the batch size at which a step makes half the progress of a noise-free one."""
    noise_is_lower_bound: bool | None = None
    """Whether the signal is so faint that the noise scale is only known to be at least that."""
    noise_low_groups: float | None = None
    """The lower end of the noise scale's confidence interval."""
    noise_high_groups: float | None = None
    """Its upper end."""
    reward_trend: float | None = None
    """The change of the reward a step."""
    reward_trend_error: float | None = None
    """The standard error of that change."""
    collapsed: bool | None = None
    """Whether training has collapsed."""
    alarm: str | None = None
    """The watchdog's alarm, `warning` or `collapse`, for as long as the state lasts."""
    alarm_cause: str | None = None
    """The measurements behind that alarm."""
    plateau: str | None = None
    """`stalled` or `solved`, for as long as the run has stopped learning."""
    latency_curve: Mapping[str, Entry] | None = None
    """The fitted decode latency, as the fields of a `LatencyCurve`."""
    predicted_goodput: Number | None = None
    """What the performance model predicts for these knobs, in noise-free steps a second."""
    measured_goodput: Number | None = None
    """The step's estimated progress over its time, in the same unit."""

    # Where the time went.
    computed_tokens: int
    """The tokens that the trainer computed on."""
    train_s: float
    """The trainer's time for the step."""
    publish_s: float
    """Its time to send the new weights."""
    load_s: float | None = None
    """The mean time that a sampler paused to load them."""
    deadline_wait_s: float
    """How long the trainer had a full batch, but waited for a group that had reached the staleness limit."""
    reward_s: float
    """The mean time from a group's last token until it was scored."""
    scoring_s: float | None = None
    """The part of `reward_s` in which a reward worker was at work."""
    lent: bool
    """Whether the trainer slots sampled in this interval."""
    moved: bool
    """Whether a role move, a fault or an evaluation disturbed this interval's timings."""
    move_s: float | None = None
    """How long the trainer stood still for a role move that ended in this interval."""
    slot_s: Mapping[str, Annotated[Number, OR_NAN]] = EMPTY
    """The time that all slots together spent in each state, such as `starved`."""
    decode: Sequence[Decode] = ()
    """The engines' timings, summed over engine steps of similar batch size."""

    # Only with an environment. The means and counts are over the episodes that the step trained on.
    episodes: Count | None = None
    """How many episodes were allowed to be in flight."""
    max_episodes: int | None = None
    """The most that the job allows."""
    peak_episodes: int | None = None
    """The most that were in flight."""
    episode_limit_s: float | None = None
    """How long seats stood empty only because no more episodes were allowed."""
    turns_mean: Amount | None = None
    """The mean number of turns."""
    segments_mean: Amount | None = None
    """The mean number of an episode's segments. An agent starts another when it doesn't go on with a conversation."""
    forked_share: Amount | None = None
    """The share of the episodes that have more than one."""
    turns_max: int | None = None
    """The highest number of turns."""
    observation_tokens_mean: float | None = None
    """The mean number of tokens that the environment added to an episode."""
    environment_wait_s: Amount | None = None
    """An episode's mean total wait for its environment."""
    environment_wait_max_s: Amount | None = None
    """The longest such wait."""
    call_waits_s: Sequence[float] = ()
    """Each wait between two turns."""
    tool_calls: Count | None = None
    """The calls of tools."""
    tool_errors: Count | None = None
    """Those that failed."""

    # Totals of the run so far.
    ledger: Mapping[str, int] = EMPTY
    """How many groups were issued, trained, dropped and failed, and how many are outstanding.

    `passed_over` counts the prompts that were skipped, for which no group is issued.
    """
    reward_gain_sum: Number | None = None
    """The whole gain of the steps that made these weights, since the reward last changed its meaning."""
    reward_gain_sum_error: Amount | None = None
    """The standard error of that."""
    reward_gain_steps: Count | None = None
    """How many of those steps had a `reward_gain`."""
    reward_gain_bridged: Number | None = None
    """The part of the sum that is the training reward's rise across the gaps in `reward_gain`, if there are any."""
    role_moves: int | None = None
    """The changes of the split between trainers and samplers."""
    rollbacks: int | None = None
    """The returns to an earlier step after a collapse."""
    faults: int | None = None
    """The losses of workers."""

    # Only in a simulation.
    progress: Amount | None = None
    """The progress so far by the goodput formula, in noise-free steps."""
    held_out_reward: float | None = None
    """The held-out reward of a simulated learner that really learns."""

    @property
    def knobs(self) -> Knobs:
        return Knobs(self.trainers, self.batch_groups, self.max_staleness, self.concurrency, self.lending)

    @property
    def groups_with_gradient(self) -> int:
        """The groups whose rewards moved the weights. A record that doesn't count them may show that none did."""
        if self.taught_groups is not None:
            return self.taught_groups
        stood_still = self.update_kl is not None and self.update_kl[0] == 0
        if self.updated is False or self.grad_norm == 0 or stood_still:
            return 0
        groups = self.number("groups") or self.number("batch_groups") or 1
        return max(0, int(groups - (self.number("skipped_groups") or 0)))


PER_ROLLOUT = ("response_tokens", "prompt_ids", "call_waits_s")
WITHOUT_ROLLOUTS = tuple(field for field in StepRecord.FIELDS if field not in PER_ROLLOUT)
"""The fields whose size doesn't grow with the batch. The others would take gigabytes for a long run."""
