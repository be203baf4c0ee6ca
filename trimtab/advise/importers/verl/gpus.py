"""Finds how many GPUs a verl job has, from the config that it prints or from its metrics."""

import re
from collections import deque

from trimtab.advise.fields import Values

COUNTS = ("perf/total_num_tokens", "perf/time_per_step", "perf/throughput", "global_seqlen/mean")
SIZE = r"(nnodes|n_gpus_per_node)"
TOKEN = re.compile(rf"""'(\w+)': \{{|'{SIZE}': (\d{{1,6}})(?=[,}}])|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|([{{}}])""")
"""A section, a size, a string or a brace. Strings are matched so that the braces in them are not counted."""
OVERRIDE = re.compile(rf"(?<![\w.])(trainer|rollout|actor_rollout_ref\.rollout)\.{SIZE}=(\d{{1,6}})\b")
DEEPEST = 16
LONGEST_LINE = 20_000


class Config:
    """Reads the sizes in the config that verl pretty-prints at its start, and in an echoed command line."""

    def __init__(self) -> None:
        self._sections: deque[str] = deque(maxlen=DEEPEST)
        self._sizes: dict[tuple[str, str], int] = {}

    @property
    def trainers(self) -> int | None:
        return self._gpus("trainer")

    @property
    def samplers(self) -> int | None:
        return self._gpus("rollout") or self._gpus("actor_rollout_ref.rollout")

    def feed(self, line: str) -> None:
        if len(line) > LONGEST_LINE:
            return
        if "nnodes=" in line or "n_gpus_per_node=" in line:
            self._sizes |= {(section, key): int(count) for section, key, count in OVERRIDE.findall(line)}
        opens_section = "': {" in line
        continues_section = self._sections and ("'" in line or "}" in line)
        if not (opens_section or continues_section):
            return
        for section, key, count, brace in TOKEN.findall(line):
            if key:
                self._sizes[".".join(self._sections), key] = int(count)
            elif section or (brace == "{" and self._sections):
                self._sections.append(section)
            elif brace == "}" and self._sections:
                self._sections.pop()

    def _gpus(self, section: str) -> int | None:
        nodes = self._sizes.get((section, "nnodes"), 0)
        gpus_per_node = self._sizes.get((section, "n_gpus_per_node"), 0)
        return nodes * gpus_per_node or None


def gpus_and_ranks(row: Values) -> tuple[int | None, int | None]:
    """Infers the number of GPUs of both roles, and the number of data-parallel trainer ranks.

    `perf/throughput` is logged for one GPU, and `global_seqlen/mean` for one rank.
    """
    tokens, seconds, per_gpu, per_rank = (row.get(key, 0.0) for key in COUNTS)

    def whole(share: float) -> int | None:
        count = tokens / share if share else 0.0
        return round(count) if 0.5 < count < 1e6 and abs(count - round(count)) < 0.05 else None

    return whole(seconds * per_gpu), whole(per_rank)
