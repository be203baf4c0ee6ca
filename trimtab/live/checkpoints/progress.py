"""The state of a run apart from the trainer's tensors. A checkpoint stores it, and an attempt starts from it."""

from dataclasses import dataclass, field, replace
from typing import Any

from controller.episodes import starting_episodes
from controller.knobs import Knobs, Limits
from controller.state import State, initial_state
from controller.watchdog.health import Health
from trimtab.config.trainer_settings import lora_of
from trimtab.errors import InputError
from trimtab.live.checkpoints.fingerprints import ids_fingerprint
from trimtab.live.prompts.order import Position
from trimtab.preflight.checks import CheckedJob

BASE_WEIGHTS = "the fingerprint of the LoRA adapter's base model"
TOKEN_IDS = "the fingerprint of the tokenizer's ids"


@dataclass(frozen=True)
class Rewards:
    first: tuple[float, ...] = ()
    """Stored checkpoints may have this, but nothing reads it."""
    last: tuple[float, ...] = ()
    """The mean reward of each of the latest groups."""


@dataclass(frozen=True)
class Progress:
    identity: dict[str, Any]
    """What a resumed job must have in common with the one that began the run."""
    knobs: Knobs
    slots: int
    controller: State
    step: int = 0
    time_s: float = 0.0
    wall_s: float = 0.0
    role_moves: int = 0
    closed: dict[str, int] = field(default_factory=dict)
    """The ledger's counts of trained, dropped and failed groups."""
    position: Position = field(default_factory=Position)
    rewards: Rewards = field(default_factory=Rewards)
    seat_s: tuple[float, float] = (0.0, 0.0)
    """Seconds summed over all engine seats, and over the seats that were taken. They give the bubble ratio."""
    slots_started: int = 0
    """Seeds each new engine. With the job's seed, the step and the position, it is the run's only random state."""
    evaluating: bool = True
    """Whether an evaluation was under way or due, and so has to be started again."""
    records: dict[str, int] = field(default_factory=dict)
    """The sizes of the run folder's record files."""
    job: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """The job that wrote the checkpoint, and what its scores depended on. A resume may change both."""
    is_guard: bool = False
    """Whether it was written only as a state to go back to, and so doesn't count toward `train.keep_checkpoints`."""

    @property
    def health(self) -> Health:
        return self.controller.signals.health

    def with_health(self, health: Health) -> "Progress":
        signals = replace(self.controller.signals, health=health)
        return replace(self, controller=replace(self.controller, signals=signals))

    def knobs_for(self, limits: Limits) -> Knobs:
        """Return the knobs to start with. On another number of slots, the trainer keeps its share of them."""
        trainers = round(self.knobs.trainers * limits.slots / self.slots)
        return limits.made_workable(self.knobs._replace(trainers=trainers))

    def check_continues(self, checked: CheckedJob) -> None:
        for what, now in identity_of(checked).items():
            before = self.identity.get(what, now)
            if before != now:
                raise InputError(f"this job can't resume that run: {what} was {before}, and is now {now}")


def at_the_start(checked: CheckedJob) -> Progress:
    job = checked.job
    limits = checked.limits
    knobs = checked.policy.starting_knobs(job.start.knobs(limits), limits)
    state = initial_state(checked.policy, job.start.batch_groups, knobs, checked.profile, warm=True)
    state = replace(state, episodes=starting_episodes(checked.policy, job.start.episodes, knobs, limits))
    state = state.limited_to(job.train.max_rate_scale).pinned_by(checked.policy, job.train.learning_rate, at_once=True)
    return Progress({}, knobs, limits.slots, state)


def identity_of(checked: CheckedJob) -> dict[str, Any]:
    job = checked.job
    dataset = checked.train.dataset
    lora = lora_of(checked.job)
    return {
        "the model": checked.model.fingerprint,
        **{f"the model's {key}": value for key, value in checked.model.beyond_shapes.items()},
        TOKEN_IDS: ids_fingerprint(checked.model.tokenizer),
        "model.lora_rank": lora and lora.rank,
        "model.lora_alpha": lora and lora.alpha,
        BASE_WEIGHTS: checked.base_fingerprint if lora else None,
        **({"the fingerprint of the KL term's reference": checked.base_fingerprint} if job.algorithm.kl_coef else {}),
        "the data": f"{len(dataset)} prompts with fingerprint {dataset.fingerprint()}",
        "data.shuffle": job.data.shuffle,
        "train.seed": job.train.seed,
    }
