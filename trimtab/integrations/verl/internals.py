"""The private names of verl's trainer, engine and queue that the plug-in uses. They were checked against verl 0.9.1."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import ray
import transfer_queue
import verl
from verl.trainer.ppo.v1 import trainer_base

CHECKED_VERSION = "0.9"

ADD_BATCH = "_add_batch_to_generate"
ADD_PROMPTS = "_add_prompts_to_generate"
BALANCE_BATCH = "_balance_batch"
COMPUTE_METRICS = "_compute_metrics"
SAVE_CHECKPOINT = "_save_checkpoint"
UPDATE_ACTOR = "_update_actor"
TRAINER_METHODS = (ADD_BATCH, ADD_PROMPTS, BALANCE_BATCH, COMPUTE_METRICS, SAVE_CHECKPOINT, UPDATE_ACTOR)
MICRO_BATCH_CONTEXT = "_gradient_sync_context"
"""The FSDP engine's context around one micro-batch's forward and backward pass."""


def why_unknown(trainer: Any) -> str | None:
    if verl.__version__.split(".")[:2] != CHECKED_VERSION.split("."):
        return f"it knows the insides of verl {CHECKED_VERSION}, and those of verl {verl.__version__} may differ"
    missing = [name for name in TRAINER_METHODS if not hasattr(trainer, name)]
    return f"verl {verl.__version__} has no PPOTrainer.{missing[0]}; install verl 0.9.1" if missing else None


def outstanding_groups() -> int:
    """The prompts that have been sent to the samplers, and have not been trained on."""
    return trainer_base._count_tq_prompt_groups()


def rows_of(batch: Any, keys: Sequence[str], fields: Sequence[str] | None = None) -> Any:
    """Fetch some of a batch's responses from verl's queue."""
    return transfer_queue.kv_batch_get(keys=list(keys), partition_id=batch.partition_id, select_fields=fields)


def group_of(key: str) -> str:
    """A response's key is `GROUP_EPISODE_PART`, where an agent's episode may have several parts."""
    return key.rsplit("_", 2)[0]


def episode_of(key: str) -> str:
    return key.rpartition("_")[0]


def on_engines(trainer: Any, function: Callable[[Any], Any]) -> list[Any]:
    """Call a function with the actor's engine in each training worker."""
    call = partial(_with_engine, function)
    return ray.get([worker.__ray_call__.remote(call) for worker in trainer.actor_rollout_wg.workers])


def _with_engine(function: Callable[[Any], Any], process: Any) -> Any:
    (actor,) = (role.actor for role in process.worker_dict.values() if getattr(role, "actor", None))
    return function(actor.engine)


@contextmanager
def micro_batches_made_by(wrapper: Callable[..., Any]) -> Iterator[None]:
    """The FSDP engine divides an update's responses with a function of its module, which `wrapper` gets first."""
    module: Any = import_module("verl.workers.engine.fsdp.transformer_impl")
    usual = module.prepare_micro_batches
    module.prepare_micro_batches = partial(wrapper, usual)
    try:
        yield
    finally:
        module.prepare_micro_batches = usual
