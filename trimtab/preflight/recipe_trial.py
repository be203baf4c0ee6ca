"""Checks the recipe before any worker starts: the user's own loss, the adapter, and keys that would do nothing."""

from collections.abc import Iterator
from pathlib import Path

from trainer.config import Lora, LossConfig
from trimtab.config.adapter_files import read_adapter_info
from trimtab.config.algorithm import LOSSES
from trimtab.config.job import Job, Train
from trimtab.config.user_code.errors import describe
from trimtab.config.user_code.loading import NamedFunction
from trimtab.errors import InputError
from trimtab.heavy_imports import heavy_imports


def recipe_warnings(job: Job) -> Iterator[str]:
    algorithm = job.algorithm.resolved()
    train = job.train
    usual = Train()
    weighs = algorithm.loss == "trust_region" or algorithm.ratio_against == "trainer"
    for key, read in (("trust_region", algorithm.loss == "trust_region"), ("max_importance_weight", weighs)):
        if algorithm.loss in LOSSES and not read and getattr(train, key) != getattr(usual, key):
            yield f"train.{key} has no effect under the loss {algorithm.loss}; algorithm.clip_high sets its limit."
    if train.steps and train.warmup_steps >= train.steps:
        yield f"train.warmup_steps is {train.warmup_steps}, so the run's {train.steps} steps are all warm-up."
    if job.model.adapter and algorithm.kl_coef:
        yield "The KL term's reference is the model without its adapter, so it pulls the starting adapter toward zero."
    if job.eval.given and not job.eval.overlap and job.eval.every_steps == 1:
        yield "With eval.every_steps = 1, every step waits for an evaluation, so the controller gets no timings."
    if job.eval.overlap and train.keep_best:
        yield "With eval.overlap an evaluation seldom describes one model, so few steps can be kept as the best."


def try_loss(config: LossConfig) -> None:
    if not isinstance(config.function, NamedFunction):
        return
    with heavy_imports():
        import torch

        from trainer.loss import BadLoss, LossInputs, token_losses

    sampled = torch.tensor([-0.5, -1.0, -2.0, -0.1, -0.7])
    logprobs = (sampled - 0.05).requires_grad_()
    reference = sampled if config.kl_coef else None
    advantages = torch.tensor([1.0, 1.0, 1.0, -1.0, -1.0])
    sequences = torch.tensor([0, 0, 0, 1, 1])
    try:
        token_losses(LossInputs(logprobs, sampled, advantages, sequences, config, reference))[0].sum().backward()
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, BadLoss) else describe(error)
        raise InputError(f"algorithm.loss {config.function.given!r} failed when it was tried: {cause}") from None


def try_adapter(job: Job, lora: Lora | None) -> list[str]:
    """Refuse an adapter that doesn't fit the model's layers. Return a warning if it names another model."""
    if not (lora and lora.start):
        return []
    with heavy_imports():
        from safetensors import SafetensorError

        from trainer.adapters import read_adapter
        from trainer.pretrained import trained_shapes

    try:
        given = {name: tuple(weight.shape) for name, weight in read_adapter(lora.start).items()}
        wanted = trained_shapes(job.model.name, lora, job.model.revision)
    except (SafetensorError, ValueError) as error:
        raise InputError(f"model.adapter: {lora.start} doesn't fit {job.model.name}: {str(error)[:300]}") from None
    names = sorted(given.keys() | wanted.keys())
    misfits = [name for name in names if given.get(name) != wanted.get(name) or "lora_embedding" in name]
    if misfits:
        raise InputError(
            f"model.adapter: {len(misfits)} weights of {lora.start} don't fit the linear layers of {job.model.name}, "
            f"such as {misfits[0]}; check model.name"
        )
    base = read_adapter_info(lora.start).base
    if base and Path(base).name != Path(job.model.name).name:
        return [f"The adapter says that it was trained on {base}, but model.name is {job.model.name}."]
    return []
