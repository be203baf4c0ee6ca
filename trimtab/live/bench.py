"""`trimtab bench` makes a short scripted run of the user's job, through every code path that depends on the device.

It reports which paths worked, and fits a profile to their timings.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from controller.knobs import Knobs, Limits
from controller.policy import Policy
from trainer.config import LARGEST_GAP
from trimtab import api
from trimtab.config.job import load_job
from trimtab.config.policy_file import load_policy
from trimtab.config.profile import Memory
from trimtab.config.settings import as_toml
from trimtab.errors import InputError
from trimtab.live.launch import checked_job
from trimtab.preflight.checks import CheckedJob
from trimtab.records.recorded_steps import iter_steps
from trimtab.records.run_folder import choose_folder
from trimtab.records.step_record import StepRecord
from trimtab.simulation.calibration.run import scenario_of_run

STEPS = 30


class Check(NamedTuple):
    what: str
    passed: bool
    detail: str = ""


def bench(job_file: Path, overrides: Iterable[str], out: Path, run_folder: Path | None) -> dict[str, Any]:
    if out.exists() or not out.parent.is_dir():
        raise InputError(f"{out} {'exists already' if out.exists() else 'is in no folder that exists'}; choose another")
    folder = choose_folder(run_folder, "bench")
    checked = checked_job(load_job(job_file, overrides), Policy())
    run = folder / "run"
    summary = _run(checked, folder)
    steps = list(iter_steps(run / "steps.jsonl"))
    checks = _checks(checked, summary, steps)
    scenario, notes = scenario_of_run(run)
    profile = scenario.profile.model_copy(update={"memory": _memory(checked), "transport": summary["weight_sync"]})
    out.write_text(f"# Measured by `trimtab bench`.\n{as_toml(profile)}", encoding="utf-8")
    return {
        "status": "finished" if all(check.passed for check in checks) else "failed",
        "device": checked.job.cluster.device,
        "checks": [check._asdict() for check in checks],
        "profile": profile.model_dump(exclude={"sources", "memory"}),
        "notes": [note for note in notes if "bias" not in note],
        "out": str(out),
        "run_folder": str(run),
    }


def script(start: Knobs, limits: Limits) -> list[dict[str, Any]]:
    """Return a script that varies each knob, moves a slot each way, trains at lag 0, and ends colocated."""
    movable = range(limits.min_trainers, limits.slots)
    other = next((each for each in (start.trainers + 1, start.trainers - 1) if each in movable), start.trainers)
    more_seats = min(2 * start.concurrency, limits.max_concurrency)
    return [
        {"step": 4, "concurrency": max(1, start.concurrency // 2)},
        {"step": 7, "concurrency": more_seats, "batch_groups": 2 * start.batch_groups},
        {"step": 10, "trainers": other},
        {"step": 14, "concurrency": start.concurrency, "batch_groups": start.batch_groups},
        {"step": 18, "trainers": start.trainers, "max_staleness": 0},
        {"step": 24, "trainers": limits.slots, "max_staleness": min(1, limits.staleness_ceiling)},
    ]


def _run(checked: CheckedJob, folder: Path) -> dict[str, Any]:
    ends = {"steps": STEPS - 1, "max_groups": None, "epochs": None, "max_time_s": None, "target_reward": None}
    one_update = {"minibatches": 1, "reuse": 1}  # which is what a profile describes
    job = checked.job.updated(train={**ends, **one_update, "keep_checkpoints": 1}, cluster={"max_recoveries": 0})
    moves = script(job.start.knobs(checked.limits), checked.limits)
    policy = Policy.model_validate(load_policy("static").model_dump() | {"script": moves})
    folder.mkdir(parents=True, exist_ok=True)
    for name, settings in (("job.toml", job), ("policy.toml", policy)):
        (folder / name).write_text(as_toml(settings), encoding="utf-8")
    first = api.run(folder / "job.toml", policy=folder / "policy.toml", out=folder / "run")
    last = api.run(folder / "job.toml", out=folder / "run", overrides={"train.steps": STEPS}, resume=True)
    return last | {"broadcasts": first["broadcasts"], "weight_sync": first["weight_sync"]}


def _checks(checked: CheckedJob, summary: dict[str, Any], steps: list[StepRecord]) -> list[Check]:
    job = checked.job
    limits = checked.limits
    on_policy = [step for step in steps[1:] if step.staleness_max == 0 and step.updated]
    gaps = [step.logprob_gap for step in on_policy if step.logprob_gap is not None]
    agree = bool(gaps) and max(gaps) < LARGEST_GAP[job.model.dtype]
    undone = (Path(summary["run_folder"]) / "logs" / "undone-steps.jsonl").exists()
    updates = sum(1 for step in steps if step.updated)
    apart = f"{max(gaps):.2g} apart" if gaps else "never compared"
    checks = [
        Check("Training steps", updates > 0, f"{updates} updates"),
        Check("The same log-probabilities in both roles", agree, apart),
        Check("Sleep, wake and offload while lent", any(step.lent and step.updated for step in steps)),
        Check("A checkpoint, and a resume from it", summary["steps"] == STEPS and not undone),
    ]
    if limits.slots > limits.min_trainers:
        checks.append(Check("Role moves", summary["role_moves"] > 0, str(summary["role_moves"])))
        if job.cluster.weight_sync == "broadcast":
            sent = summary["broadcasts"]
            checks.append(Check("Weights by broadcast", sent > STEPS / 3, f"{sent} times"))
    return checks


def _memory(checked: CheckedJob) -> Memory | None:
    if not (checked.machine.on_cuda and checked.model.shape):
        return None
    gpu_gb = checked.machine.device_bytes / 1e9
    job = checked.job
    return Memory(
        gpu_gb=gpu_gb,
        lora_rank=job.model.lora_rank,
        activation_checkpointing=bool(job.train.activation_checkpointing),
        kl_term=job.algorithm.kl_coef > 0,
        **vars(checked.model.shape),
    )
