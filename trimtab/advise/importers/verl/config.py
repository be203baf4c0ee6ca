"""Finds a verl job's settings and GPUs, from the config that it prints or from its metrics."""

import re
from collections import deque

from trimtab.advise.fields import Values
from trimtab.advise.timings import Mode

COUNTS = ("perf/total_num_tokens", "perf/time_per_step", "perf/throughput", "global_seqlen/mean")
SCALAR = r"(?:'(\w{1,40})'|([\w.]{1,40}))(?=[,}])"
TOKEN = re.compile(rf"""'(\w+)': (?:(\{{)|{SCALAR})|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|([{{}}])""")
"""A section, a setting, a string or a brace. Strings are matched so that the braces in them are not counted."""
OVERRIDE = re.compile(r"(?<![\w.])((?:trainer|rollout|actor_rollout_ref|data|reward)\.[\w.]{1,100})=([\w.]{1,40})\b")
MOST_SETTINGS = 5000
MODES: dict[str, Mode] = {"sync": "synchronous", "colocate_async": "colocated", "separate_async": "asynchronous"}
DEEPEST = 16
LONGEST_LINE = 20_000


class Config:
    """Reads the plain settings in the config that verl pretty-prints at its start, and in an echoed command line."""

    def __init__(self) -> None:
        self._sections: deque[str] = deque(maxlen=DEEPEST)
        self.settings: dict[str, str] = {}

    @property
    def trainers(self) -> int | None:
        return self._gpus("trainer")

    @property
    def samplers(self) -> int | None:
        return self._gpus("rollout") or self._gpus("actor_rollout_ref.rollout")

    @property
    def mode(self) -> Mode | None:
        is_v1 = self.settings.get("trainer.use_v1") != "False"
        return MODES.get(self.settings.get("trainer.v1.trainer_mode", "")) if is_v1 else None

    def feed(self, line: str) -> None:
        if len(line) > LONGEST_LINE or len(self.settings) > MOST_SETTINGS:
            return
        if "nnodes=" in line or "n_gpus_per_node=" in line:
            self.settings.update(OVERRIDE.findall(line))
        opens_section = "': {" in line
        continues_section = self._sections and ("'" in line or "}" in line)
        if not (opens_section or continues_section):
            return
        for key, opens, word, number, brace in TOKEN.findall(line):
            if word or number:
                self.settings[".".join([*self._sections, key])] = word or number
            elif opens or (brace == "{" and self._sections):
                self._sections.append(key)
            elif brace == "}" and self._sections:
                self._sections.pop()

    def _gpus(self, section: str) -> int | None:
        sizes = (self.settings.get(f"{section}.{key}", "") for key in ("nnodes", "n_gpus_per_node"))
        nodes, gpus_per_node = (int(size) if size.isdecimal() and len(size) < 7 else 0 for size in sizes)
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
