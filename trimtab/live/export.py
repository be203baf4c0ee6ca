"""Implements `trimtab export`: writes the model of one of a run's steps as a folder that `transformers` loads."""

import shutil
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.config import Lora
from trimtab.config.job import Job
from trimtab.config.settings import read_settings, validated
from trimtab.config.trainer_settings import lora_of
from trimtab.data.model_files import load_tokenizer, local_weights, read_chat_template
from trimtab.errors import InputError
from trimtab.heavy_imports import heavy_imports
from trimtab.live.checkpoints.kept_models import KeptModels
from trimtab.live.checkpoints.own_files import FOR_ITS_SCORE, MANIFEST, step_of_model
from trimtab.live.checkpoints.progress import BASE_WEIGHTS
from trimtab.live.checkpoints.same_model import weights_fingerprint
from trimtab.live.checkpoints.store import CheckpointStore, step_of
from trimtab.records.comparable_scores import comparable_since
from trimtab.records.reading import read_summary
from trimtab.records.recorded_steps import iter_steps


def export(
    run: Path, out: Path, asked: str | None, say: Callable[[str], None], bfloat16: bool = False
) -> dict[str, Any]:
    """`asked` is a step's number, `best`, or None for the latest kept step that isn't from a collapse."""
    if not (run / "steps.jsonl").is_file():
        raise InputError(f"{run} is not the folder of a run: it has no steps.jsonl")
    if "model" not in (settings := read_settings(run / "job.toml")):
        raise InputError(f"{run} holds a simulated run, which has no model")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists and is not an empty folder; choose another with --out")
    job = validated(Job, settings, str(run / "job.toml"))
    kept = _kept_steps(run)
    step = _choose(run, asked, kept, say)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.resolve().name}-", dir=out.resolve().parent) as scratch:
            draft = Path(scratch) / "model"
            _write(job, run, kept[step], draft, bfloat16)
            draft.replace(out.resolve())
    except OSError as error:
        raise InputError(f"can't export {kept[step]} to {out}: {error}") from error
    score = KeptModels(run).scores().get(step)
    return {"step": step, "model": str(out.resolve()), "held_out_reward": score and score.reward}


def _kept_steps(run: Path) -> dict[int, Path]:
    """Where each step's weights are. If `model/` doesn't have its step, the summary may."""
    models = KeptModels(run)
    summary = read_summary(run)
    kept = {step_of(path): path for path in CheckpointStore(run, 0, print).paths()}
    kept |= {step: models.path(step) for step in models.steps()}
    final = summary.get("model_step", summary.get("steps") if summary.get("status") == "finished" else None)
    if (saved := step_of_model(run / "model")) is not None:
        final = saved
    if final is not None and (run / "model").is_dir():
        kept[final] = run / "model"
    return kept


def _choose(run: Path, asked: str | None, kept: dict[int, Path], say: Callable[[str], None]) -> int:
    if not kept:
        raise InputError(f"{run} has kept neither a model nor a checkpoint")
    if asked is None:
        step = _latest_good(run, kept, say)
    elif asked == "best":
        step = _best(run, kept, say)
    elif asked.isdecimal() and len(asked) < 20:
        step = int(asked)
    else:
        raise InputError(f"--step is {asked!r}, but it should be a step's number or best")
    if step not in kept:
        raise InputError(
            f"{run} didn't keep step {step}; it has {', '.join(map(str, sorted(kept)))}. To keep more in another "
            "run, set train.keep_model_every_steps or train.keep_best"
        )
    return step


def _latest_good(run: Path, kept: dict[int, Path], say: Callable[[str], None]) -> int:
    saved = step_of_model(run / "model")
    store = CheckpointStore(run, 0, print)
    if saved is not None and read_summary(run).get("collapsed"):
        return saved
    latest = store.peek()
    steps = iter_steps(run / "steps.jsonl", ("step", "collapsed"))
    last_steps = deque(steps, maxlen=1)  # a killed run may have no checkpoint of it
    collapsed_by = [step.step for step in last_steps if step.collapsed]
    if latest and latest.progress.health.collapse:
        collapsed_by.append(latest.progress.step)
    if not collapsed_by:
        return max(kept)
    healthy_step = latest.progress.health.healthy_step if latest else 0
    models = [step for step in KeptModels(run).steps() if step <= healthy_step]
    checkpoint = store.last_good(healthy_step)
    good = [checkpoint.progress.step] if checkpoint else models
    if not good:
        raise InputError(f"{run} collapsed, and kept nothing from before; --step {max(kept)} gives the collapsed model")
    say(f"warning: the run had collapsed by step {min(collapsed_by)}, and step {max(good)} is its last good one")
    return max(good)


def _best(run: Path, kept: dict[int, Path], say: Callable[[str], None]) -> int:
    models = KeptModels(run)
    if (step := models.best(kept)) is None:
        raise InputError(
            f"{run} has no best step, as no kept model has a held-out score that is whole and was measured as the "
            "latest was; give the job an [eval] section, or see evals.jsonl"
        )
    scores = models.scores()
    top = max(scores, key=scores.__getitem__)
    if scores[top].reward - scores[top].error > scores[step].reward:
        other = f"step {top}, which wasn't kept," if top else "the model before training"
        say(f"warning: step {step} scored {scores[step].reward:.3g}, but {other} scored {scores[top].reward:.3g}")
    earlier = [str(each) for each in models.steps() if each not in scores]
    if earlier and comparable_since(run).evals:
        say(f"warning: a resume changed how models are scored, so these steps weren't compared: {', '.join(earlier)}")
    return step


def _write(job: Job, run: Path, source: Path, folder: Path, bfloat16: bool) -> None:
    lora = lora_of(job)
    is_checkpoint = source.parent.name == "checkpoints"
    if not (lora or is_checkpoint or bfloat16):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns(FOR_ITS_SCORE, MANIFEST))
        return
    with heavy_imports():
        import torch
        from transformers import AutoModelForCausalLM

        from trainer.adapters import read_adapter
        from trainer.buckets import NamedWeights
        from trainer.checkpoint import read_weights
        from trainer.saving import save_model
        from trimtab.cluster.weights.lora_merge import BaseWeights

    dtype = torch.bfloat16 if bfloat16 else torch.float32
    if not (lora or is_checkpoint):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, use_safetensors=True)
        save_model(model, model.named_parameters(), folder, dtype)
        load_tokenizer(str(source)).save_pretrained(folder)
        return
    base = local_weights(job.model.name, job.model.revision)
    try:
        trained = (
            read_weights(source, CheckpointStore(run, 0, print).checksum_of(source))
            if is_checkpoint
            else read_adapter(source)
        )
    except ValueError as error:
        raise InputError(f"{source} is damaged: {error}") from None
    weights: NamedWeights = trained.items()
    if lora:
        _check_base(run, base)
        weights = BaseWeights(base, Lora(lora.rank, lora.alpha), "cpu").merged(trained, torch.float32)
    save_model(AutoModelForCausalLM.from_pretrained(base, dtype="auto", use_safetensors=True), weights, folder, dtype)
    load_tokenizer(base, template=read_chat_template(job.model.chat_template)).save_pretrained(folder)


def _check_base(run: Path, base: str) -> None:
    latest = CheckpointStore(run, 0, print).peek()
    known = latest.progress.identity.get(BASE_WEIGHTS) if latest else read_summary(run).get("base_fingerprint")
    if known and known != weights_fingerprint(base):
        raise InputError(f"the model in {base} has changed since the adapter of {run} was trained on it")
