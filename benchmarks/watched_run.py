"""A run of a tiny example that a benchmark can watch, and whose own processes it can find."""

import contextlib
import json
import re
import subprocess
from pathlib import Path
from typing import Any

import psutil

from benchmarks.mishaps import POISON, add_poison
from benchmarks.runs import static_policy
from trimtab import api
from trimtab.config.settings import as_toml
from trimtab.config.shipped import write_example
from trimtab.records.reading import read_records

REWARD = """
import os
import time
import zlib
from pathlib import Path


def score(response):
    '''Varies inside nearly every group, so that the trainer always has work. A file beside it orders one fault.'''
    for order in Path(__file__).parent.glob("fault-*"):
        order.unlink()
        if order.name == "fault-raise":
            raise ValueError("an injected fault")
        if order.name == "fault-hang":
            time.sleep(1000)
        if order.name == "fault-die":
            os._exit(1)
        if order.name == "fault-fork":
            if child := os.fork():
                os.waitpid(child, 0)
                break
            raise ValueError("an injected fault, in a child")
        return float("nan")
    return zlib.crc32(response.encode()) % 100 / 100
"""


class WatchedRun:
    def __init__(
        self,
        folder: Path,
        rows: int,
        script: list[dict[str, Any]],
        keys: dict[str, Any],
        poisoned: bool = False,
        example: str = "quickstart",
        code: str = REWARD,
        job: str = "job.toml",
    ) -> None:
        """If `poisoned`, one more row follows the others, and crashes any engine that takes it."""
        self.folder = folder
        self.out = folder / "run"
        self._job = folder / job
        self._keys = keys
        write_example(example, folder)
        (folder / "rewards.py").write_text(code)
        (folder / "train.jsonl").write_text("".join((folder / "train.jsonl").read_text().splitlines(True)[:rows]))
        if poisoned:
            add_poison(folder / "model")
            with (folder / "train.jsonl").open("a") as data:
                data.write(json.dumps({"prompt": f"1+{POISON}=", "answer": "1"}) + "\n")
        (folder / "policy.toml").write_text(as_toml(static_policy(script=script)))
        self.start()

    def start(self, **changes: Any) -> None:
        policy = self.folder / "policy.toml"
        command = api.command(self._job, policy=policy, out=self.out, overrides=self._keys | changes, resume=True)
        command = ["env", "--default-signal=HUP", *command]  # under nohup, the run would ignore a hangup
        with (self.folder / "terminal.log").open("a") as terminal:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, text=True)

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def records(self, name: str) -> list[dict[str, Any]]:
        return read_records(self.out / f"{name}.jsonl")

    def step(self) -> int:
        steps = self.out / "steps.jsonl"
        return steps.read_bytes().count(b"\n") if steps.exists() else 0

    def descendants(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def workers(self, kind: str = "slot") -> list[psutil.Process]:
        """Oldest first. A log names a process, but only one that still writes to that log is ever returned."""
        logs = sorted(self.out.glob(f"logs/{kind}-*.log"), key=lambda log: int(log.stem.split("-")[1]))
        found = []
        for log in logs:
            for pid in re.findall(r"This is process (\d+)", log.read_text(errors="replace")):
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(int(pid))
                    if any(file.path == str(log.resolve()) for file in process.open_files()):
                        found.append(process)
        return found

    def summary(self) -> dict[str, Any]:
        return dict(json.loads(self.process.communicate()[0] or "{}"))
