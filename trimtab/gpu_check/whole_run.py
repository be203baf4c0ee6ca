"""A short `trimtab run` on one device, which lends it to sampling, writes a checkpoint and is resumed."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trainer.config import LARGEST_GAP
from trimtab.data.memory import ModelShape
from trimtab.gpu_check.workload import Line, write_model

NEEDED = ("ray", "pydantic", "typer")
STEPS = 4
"""The steps before the resume, and those after it."""
TIMEOUT_S = 200
JOB = """
model = {{ name = "model" }}
data = {{ path = "train.jsonl", apply_chat_template = false }}
reward = {{ function = "reward.py:score", workers = 1 }}
rollout = {{ group_size = 4, max_tokens = 24, max_concurrency = 64, gpu_memory_share = 0.3 }}
train = {{ learning_rate = 1e-5 }}
start = {{ batch_groups = 8, max_staleness = 0 }}
cluster = {{ device = "{device}", slots = 1 }}
"""
REWARD = """
def score(response):
    return sum(word.endswith("0") for word in response.split())
"""


def whole_run(shape: ModelShape, device: str, folder: Path) -> Iterator[Line]:
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        yield Line("A whole run", None, f"left out, as {missing[0]} isn't installed")
        return
    _write_job(shape, device, folder)
    first = _run(folder, STEPS)
    yield Line("A run lends the device, and writes a checkpoint", bool(first["checkpoint"]), _in_words(first))
    second = _run(folder, 2 * STEPS)
    steps = list(map(json.loads, (folder / "run/steps.jsonl").read_text().splitlines()))
    is_whole = [step["step"] for step in steps] == list(range(1, 2 * STEPS + 1)) and not second["faults"]
    yield Line(
        "It resumes, and ends with no fault", is_whole and all(step["updated"] for step in steps), _in_words(second)
    )
    gap = max(step["logprob_gap"] or 0 for step in steps)
    yield Line("Its roles agree in every step", 0 < gap < LARGEST_GAP["bfloat16"], f"{gap:.2g} apart", gap)


def _write_job(shape: ModelShape, device: str, folder: Path) -> None:
    write_model(shape, "cpu", folder / "model")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(shape.vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder / "model")
    rows = ({"prompt": f"w{first} w{second}"} for first in range(20, 30) for second in range(20, 30))
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    (folder / "job.toml").write_text(JOB.format(device=device))


def _run(folder: Path, steps: int) -> dict[str, Any]:
    """Its warnings and errors go to standard error, and so do its workers' logs if it fails."""
    options = [f"--out={folder / 'run'}", "--resume", "--policy=static", f"--set=train.steps={steps}", "--json"]
    command = [sys.executable, "-m", "trimtab", "run", str(folder / "job.toml"), *options]
    try:
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=TIMEOUT_S, check=True).stdout)
    except subprocess.SubprocessError:
        for log in sorted(folder.glob("run/logs/*.log")):
            print(f"{log.name} ends with:\n{log.read_text(errors='replace')[-3000:]}", file=sys.stderr)
        raise


def _in_words(summary: dict[str, Any]) -> str:
    return f"{summary['steps']} steps on {summary['setting']['hardware']}"
