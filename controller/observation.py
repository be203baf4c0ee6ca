"""All that the controller sees of a run, live or simulated: one observation a step. `None` means not measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any, NamedTuple

from controller.knobs import Knobs, Limits


class DecodeReading(NamedTuple):
    """Sums over several engine steps. Latency is linear in these terms, so sums can be fitted like single steps."""

    steps: int
    sequences: float
    kv_tokens: float
    prefill_tokens: float
    seconds: float

    def plus(self, other: "DecodeReading") -> "DecodeReading":
        return DecodeReading(*map(add, self, other))


class EpisodeReading(NamedTuple):
    """What the environment did in one episode."""

    turns: int
    observation_tokens: int
    waits_s: Sequence[float]
    """The time that it took to start the episode, and then to answer each turn."""
    tool_calls: int = 0
    tool_errors: int = 0

    @property
    def calls_s(self) -> Sequence[float]:
        """The waits between two turns."""
        return self.waits_s[1 : self.turns]


@dataclass(frozen=True)
class TrainerReading:
    train_s: float
    publish_s: float
    computed_tokens: int
    ess: float | None = None
    """The effective sample size (ESS) of the tokens' untruncated importance weights, as a share: 1 is on-policy."""
    ess_by_lag: Mapping[int, tuple[int, float]] = field(default_factory=dict)
    """For each token lag, the number of tokens and their ESS."""
    noise_signal: float | None = None
    """An unbiased estimate of |G|^2, the squared norm of the true gradient. It can be negative."""
    noise_variance: float | None = None
    """An unbiased estimate of tr(Sigma), the total variance of one group's gradient."""
    sequence_ess: float | None = None
    entropy: float | None = None
    """The sampler's entropy, in nats a token."""
    kl: float | None = None
    """The KL divergence from the sampler to the trainer, in nats a token."""
    kl_by_lag: Mapping[int, tuple[int, float]] = field(default_factory=dict)
    """For each token lag, the number of tokens and their KL divergence."""
    masked_share: float | None = None
    """The share of the tokens that had left the trust region."""
    truncated_share: float | None = None
    """The share of the tokens whose importance weight was truncated."""
    update_kl: float | None = None
    """The KL by which this step's own update moved the model, if the loop measures that directly."""
    update_kl_floor: float | None = None
    """What that measurement gives for no update at all, through rounding."""
    taught_groups: int | None = None
    """The groups whose advantages gave this step's update a gradient. It is 0 if no update was applied."""
    reward_gain: float | None = None
    """The measured rise in the expected reward for one step. It describes the few steps before this one."""
    reward_gain_error: float | None = None
    """The standard error of that."""
    drift_loss: float | None = None
    """The reward that those steps lost by going beyond where it is linear. It grows with the square of the rate."""
    grad_norm: float | None = None
    """The gradient's norm, before clipping."""
    kl_from_start: float | None = None
    """The KL divergence from the starting weights to those after this step, in nats a token. Few steps have it."""

    def diluted(self, share: float) -> "TrainerReading":
        """The reading if the trainer had only this share of the prompts, and the rest had equal rewards and no gain."""
        figures = {name: getattr(self, name) for name in ("reward_gain", "reward_gain_error", "drift_loss")}
        return replace(self, **{name: share * value for name, value in figures.items() if value is not None})


@dataclass(frozen=True)
class BatchReading:
    """The groups that one step trained on. A group is all the rollouts of one prompt."""

    response_tokens: Sequence[Sequence[int]]
    """For each group, the length of each rollout. It counts only generated tokens, and no observations."""
    prompt_tokens_mean: float
    skipped_groups: int
    staleness_mean: float
    staleness_max: int
    reward_s: float = 0.0
    """The mean time from a group's last token until it was scored."""
    staleness_counts: Sequence[int] = ()
    """The number of groups at each lag, from 0."""
    rewards: Sequence[float] = ()
    """Each group's mean reward."""
    scoring_s: float = 0.0
    """The part of `reward_s` in which a reward worker was at work. The rest is the wait for a free worker."""
    episodes: Sequence[Sequence[EpisodeReading]] = ()
    """With an environment, the episodes of each group."""
    passed_over_rewards: Sequence[float] = ()
    """For each prompt whose turn was skipped since the last step, a stand-in for its mean reward."""
    in_file_order: bool = False
    """Whether the prompts come unshuffled, so that a step's may be harder than an earlier step's."""
    stated_tokens_mean: float | None = None
    """The mean length of a response, from a user's loop that doesn't give each one."""

    @property
    def groups(self) -> int:
        return len(self.response_tokens)

    @property
    def response_tokens_mean(self) -> float | None:
        rollouts = sum(map(len, self.response_tokens))
        return sum(map(sum, self.response_tokens)) / rollouts if rollouts else self.stated_tokens_mean


@dataclass(frozen=True)
class SamplerReading:
    """What all the samplers together did since the last observation."""

    decode: Sequence[DecodeReading] = ()
    finished_rollouts: int = 0
    load_s: float | None = None
    """The mean time that a sampler paused to load new weights."""


class Outline(NamedTuple):
    """The timings of a user's loop that only times its phases. They stand in for the engines' readings."""

    overlapped: bool
    """Whether sampling goes on while the trainer steps."""
    sample_s: float | None = None
    """How long the samplers worked on a batch."""
    fixed_s: float | None = None
    """The part of this step's time that would be the same for any batch size."""


@dataclass(frozen=True)
class Observation:
    step: int
    time_s: float
    interval_s: float
    """The time since the last observation."""
    knobs: Knobs
    limits: Limits
    trainer: TrainerReading
    batch: BatchReading
    samplers: SamplerReading
    slot_s: Mapping[str, float]
    """The seconds that slots spent in each state, such as `starved`. They sum to `slots * interval_s`."""
    trainer_ranks: int
    """The number of slots that trained this step. During a role move it differs from `knobs.trainers`."""
    deadline_wait_s: float = 0.0
    """How long the trainer had a full batch but waited for a group that had reached its staleness limit."""
    lent: bool = False
    """Whether the trainer slots sampled during this interval."""
    remaining_s: float | None = None
    move_pending: bool = False
    moved: bool = False
    """Whether slots changed roles during this interval. If so, its timings describe neither split."""
    move_s: float | None = None
    """How long the trainer stood still for a role move that ended in this interval."""
    tally: Mapping[str, Any] = field(default_factory=dict)
    """Running totals for the step's record. The controller doesn't read them."""
    schedule_scale: float = 1.0
    """The factor that a warm-up or a decay put on this step's learning rate, beyond the controller's own scale."""
    episodes: int | None = None
    """With an environment, how many episodes were allowed to be in flight."""
    peak_episodes: int = 0
    episode_limit_s: float = 0.0
    """How long seats stood empty only because no more episodes were allowed."""
    outline: Outline | None = None
    lacking: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each knob that must hold because a user's loop doesn't give them, the signals that it needs."""
    only_advises: bool = False
    """Whether the loop keeps its own learning rate, so that a new one is only advice."""
    spare_slots: int | None = None
    """How many slots the run has given back and may take again, or None if it can't change its size."""
    held_out_reward: float | None = None
    """A new score on the held-out set. Give each score once."""
    held_out_error: float | None = None
    """The standard error of that score."""
    held_out_step: int | None = None
    """The step whose weights were scored. The default is this step."""

    @property
    def taught(self) -> bool:
        """Whether the reward moved the weights in this step. If the loop doesn't say, the readings may show it."""
        if self.trainer.taught_groups is not None:
            return self.trainer.taught_groups > 0
        rewards = self.batch.rewards
        all_equal = len(rewards) > 1 and min(rewards) == max(rewards)
        return not all_equal and self.trainer.update_kl != 0 and self.trainer.grad_norm != 0

    @property
    def loss_groups(self) -> int:
        """The groups that the step's gradient is a mean over. Groups that were replaced are not among them."""
        replaced = self.batch.skipped_groups if self.limits.replaces_equal else 0
        return max(1, self.batch.groups - replaced)

    def groups_in(self, seconds: float) -> float:
        """How many groups the run gets through in so many seconds, at this step's pace."""
        return seconds * self.batch.groups / max(self.interval_s, 1e-9)
