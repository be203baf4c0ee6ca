"""The private names of a TRL trainer, with those that it inherits from `transformers` and those of its scheduler.

They were checked against TRL 1.20, transformers 5.17, 5.25 and 5.27, and torch 2.11, 2.13 and 2.14. A missing one never
ends the user's training. Each `why_...` function returns the cause for a warning, or None if all its names are there.
"""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

CHECKED_TRL = (1, 20)
KNOWN_TO_WORK = {"trl": "trl==1.20.*", "transformers": "transformers>=5.19,<5.28"}

INIT_TRAINING_STATE = "_init_training_state"
RUN_EPOCH = "_run_epoch"
SAVE_CHECKPOINT = "_save_checkpoint"
GENERATE_AND_SCORE = "_generate_and_score_completions"
CALCULATE_REWARDS = "_calculate_rewards"
TOKEN_LOGPROBS = "_get_per_token_logps_and_entropies"
OLD_LOGPROBS = "old_per_token_logps"
"""A key of a generation's inputs. Without it or the method before it, only the gain goes unmeasured."""

STEP_METHODS = ("training_step", "get_batch_samples", SAVE_CHECKPOINT)
GRPO_METHODS = (GENERATE_AND_SCORE, CALCULATE_REWARDS)
ASYNC_GRPO_METHODS = ("_log_step_metrics",)
LOOP_METHODS = ("train", INIT_TRAINING_STATE, RUN_EPOCH, "get_batch_samples")


def why_unknown_trainer(trainer: Any, is_async: bool) -> str | None:
    installed = version("trl")
    major, minor = map(int, installed.split(".")[:2])
    if major != CHECKED_TRL[0] or minor < CHECKED_TRL[1]:
        return f"it knows the insides of TRL {CHECKED_TRL[0]}.{CHECKED_TRL[1]}, and those of TRL {installed} may differ"
    own_methods = ASYNC_GRPO_METHODS if is_async else GRPO_METHODS
    return _why_missing("trl", trainer, own_methods) or _why_missing("transformers", trainer, STEP_METHODS)


def why_unknown_loop(trainer: Any) -> str | None:
    return _why_missing("transformers", trainer, LOOP_METHODS)


def why_no_metrics(trainer: Any) -> str | None:
    """Ask only once the trainer's constructor has returned, which is after `on_init_end`."""
    return _why_missing("trl", trainer, ["_metrics"])


def why_no_staleness_limit(trainer: Any) -> str | None:
    """Ask only once the trainer's constructor has returned."""
    return _why_missing("trl", trainer, ["_rollout_dataset"])


def training_metrics(trainer: Any) -> dict[str, list[Any]]:
    """Return each metric's values since the trainer last logged."""
    return trainer._metrics["train"]


def log_metric(trainer: Any, name: str, value: float) -> None:
    """The trainer logs the mean of the values since it last logged."""
    training_metrics(trainer)[name].append(value)


def set_max_staleness(trainer: Any, limit: int) -> None:
    """The dataset that drops stale rollouts has its own copy of the limit."""
    trainer.args.max_staleness = limit
    if dataset := getattr(trainer, "_rollout_dataset", None):
        dataset.max_staleness = limit


def syncs_lora_adapters(trainer: Any) -> bool:
    return getattr(trainer, "_lora_sync", False)


def set_logged_rates(scheduler: Any, rates: list[float]) -> None:
    """Set what the scheduler's `get_last_lr` returns, which is what TRL logs."""
    scheduler._last_lr = rates


def fsdp1_shards(trainer: Any) -> int:
    """The ranks among which FSDP1 divides a weight, or 1 without it."""
    handle = getattr(trainer.model, "_handle", None) if trainer.is_fsdp_enabled else None
    return handle.world_size if handle and handle.uses_sharded_strategy else 1


def reshard(model: Any) -> None:
    """After a forward pass with no backward, FSDP keeps some weights gathered, and they would miss the next update."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
        elif isinstance(module, FullyShardedDataParallel) and module._handle and module._handle.uses_sharded_strategy:
            module._handle.reshard(True)


def _why_missing(library: str, trainer: Any, names: Iterable[str]) -> str | None:
    for name in names:
        if not hasattr(trainer, name):
            missing = f"{type(trainer).__name__}.{name}"
            return f"{library} {version(library)} has no {missing}; install {KNOWN_TO_WORK[library]}"
    return None
