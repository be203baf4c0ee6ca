"""Keeps a run's rollouts as Parquet files, which can be read while it goes.

Past `monitor.rollouts_mb` it keeps a falling share of the prompts, so that the files grow only with the logarithm of
the run's length. The choice goes by a prompt's row alone. So it is blind to rewards, and follows the same prompts.
"""

import json
import math
import os
import secrets
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from trimtab.data.dataset import Dataset
from trimtab.errors import RunError
from trimtab.live.group_store import StoredGroup
from trimtab.records.reading import iter_records
from trimtab.records.run_folder import ROLLOUTS, RunFolder

SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "row": pa.int64(),
        "held_out": pa.bool_(),
        "prompt": pa.large_string(),
        "response": pa.large_string(),
        "reward": pa.float64(),
        "tokens": pa.int64(),
        "cut_off": pa.bool_(),
        "messages": pa.large_string(),
        "kept_share": pa.float64(),
    }
)
WRITE_EVERY_S = 30
MOST_WAITING_TOKENS = 2**22
GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples spread any run of rows evenly between 0 and 1."""


class Kept(NamedTuple):
    """One rollout, with the fields of `SCHEMA`. Texts are bytes, since one may have half of a character."""

    step: int
    row: int
    held_out: bool
    prompt: bytes
    response: bytes
    reward: float
    tokens: int
    cut_off: bool
    messages: bytes | None
    kept_share: float


class RolloutLog:
    """Call `flush` before the run folder's records are marked or rewound."""

    def __init__(self, folder: RunFolder, all_up_to_mb: float) -> None:
        self._folder = folder
        self._all_up_to = all_up_to_mb * 1e6
        self._waiting: list[Kept] = []
        self._waiting_tokens = 0
        self._written_at = -math.inf
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[dict[str, Any]] | None = None
        self.count_again()

    def count_again(self) -> None:
        """Call this after the records have been rewound."""
        self._bytes = sum(file["bytes"] for file in iter_records(self._folder.path / f"{ROLLOUTS}.jsonl"))

    def chosen(
        self, step: int, dataset: Dataset, group: StoredGroup, rewards: Iterable[float], held_out: bool = False
    ) -> list[Kept]:
        """The group's rollouts, or none if its prompt isn't among those that are kept now."""
        share = math.exp(min(0, 1 - self._bytes / self._all_up_to)) if self._all_up_to else 0
        if group.row * GOLDEN % 1 >= share:
            return []
        about = step, group.row, held_out, _text(dataset.prompt(group.row))
        conversations: list[Any] = [_text(each.messages) for each in group.played] or [None] * len(group.finished)
        return [
            Kept(*about, _text(rollout.text), reward, len(rollout.tokens), rollout.cut_off, messages, share)
            for rollout, reward, messages in zip(group.finished, rewards, conversations, strict=True)
        ]

    def add(self, rollouts: list[Kept]) -> None:
        self._waiting += rollouts
        self._waiting_tokens += sum(each.tokens for each in rollouts)

    def write_if_due(self) -> None:
        if self._waiting_tokens > MOST_WAITING_TOKENS or time.monotonic() - self._written_at > WRITE_EVERY_S:
            self._begin_writing()

    def flush(self) -> None:
        self._begin_writing()
        self._finish_writing()

    def _begin_writing(self) -> None:
        self._finish_writing()  # so at most two files' rollouts are in memory
        if self._waiting:
            self._writing = self._thread.submit(_write, self._waiting, self._folder.path / ROLLOUTS)
            self._waiting, self._waiting_tokens, self._written_at = [], 0, time.monotonic()

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            try:
                file = writing.result()
            except OSError as error:
                raise RunError(f"can't write {ROLLOUTS}/ in {self._folder.path}: {error.strerror or error}") from error
            self._folder.append(ROLLOUTS, file)
            self._bytes += file["bytes"]


def _text(value: Any) -> bytes:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace")


def _write(rollouts: list[Kept], folder: Path) -> dict[str, Any]:
    """Readers skip the draft, as its name begins with a dot."""
    name = f"step-{rollouts[-1].step:09}-{time.time_ns():x}{secrets.token_hex(2)}.parquet"
    draft = folder / ".trimtab-draft.part"
    folder.mkdir(exist_ok=True)
    try:
        with draft.open("wb") as file:
            pq.write_table(pa.table(list(zip(*rollouts, strict=True)), schema=SCHEMA), file, compression="zstd")
            file.flush()
            os.fsync(file.fileno())
        return {"file": name, "rollouts": len(rollouts), "bytes": draft.replace(folder / name).stat().st_size}
    finally:
        draft.unlink(missing_ok=True)
