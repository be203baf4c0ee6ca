"""Sends a run's records to Weights & Biases. W&B's variables, such as `WANDB_MODE` and `WANDB_ENTITY`, apply."""

import os
import secrets
from pathlib import Path
from typing import Any

from trimtab.monitoring.public_settings import public_settings
from trimtab.monitoring.readings import describe_alarm, describe_change, readings
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord

START_TIMEOUT_S = 30.0


def prepare() -> None:
    """Starts W&B's service process. Call this before Ray starts, or Ray's shutdown ends it before its last upload."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    wandb.setup()


class WandbLog:
    def __init__(self, project: str, folder: Path, config: dict[str, Any]) -> None:
        import wandb

        # W&B gets the records and some settings, but no terminal output, code or facts about the machine.
        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            init_timeout=START_TIMEOUT_S,
            login_timeout=START_TIMEOUT_S,  # on a terminal W&B prompts for a missing key, and nobody may answer
        )
        self._run = wandb.init(
            project=project,
            name=os.environ.get("WANDB_NAME", folder.name),
            id=_run_id(folder),
            resume="allow",
            dir=folder,
            config=public_settings(config),
            settings=settings,
        )
        if self._run.disabled:
            raise RuntimeError("it is disabled, either by WANDB_MODE or because `wandb login` has not been run")
        # W&B drops rows whose step decreases, as ours does after a recovery. So log ours as a column, used as x axis.
        self._run.define_metric("*", step_metric="step")
        self.place = str(folder / "wandb") if self._run.offline else str(self._run.url)
        self._alarm: str | None = None

    def step(self, record: StepRecord) -> None:
        self._run.log(readings(record))
        alarm = describe_alarm(record)
        if alarm and record.alarm != self._alarm:
            self._run.log({"step": record.step, "alarm_cause": alarm})
        self._alarm = record.alarm

    def decision(self, record: DecisionRecord) -> None:
        if change := describe_change(record):
            self._run.log({"step": record.step, "change": change})

    def close(self) -> None:
        self._run.finish()


def _run_id(folder: Path) -> str:
    """The W&B run id. It is kept in the run folder, so that a resumed run continues the same W&B run."""
    path = folder / "wandb" / "run-id"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
    return path.read_text().strip()
