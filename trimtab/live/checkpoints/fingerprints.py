"""Short hashes of what a job's scores depend on. They follow the content of its files, and not where those are."""

import ast
import hashlib
import json
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from trimtab.config.job import Job
from trimtab.config.job_data import load_held_out, load_training_data, model_of
from trimtab.config.user_code.loading import split_name
from trimtab.data.dataset import Dataset, row_text
from trimtab.data.model_files import ModelInfo

SAMPLED_ROWS = 2000
"""About so many evenly spaced training rows are hashed whole. A change that misses them all hardly moves the reward."""
TOKENIZED_ROWS = 20

Fingerprints = dict[str, str]


def fingerprints_of(job: Job, model: ModelInfo, data: Dataset, held_out: Dataset | None) -> Fingerprints:
    numbers = range(0, len(data), max(1, len(data) // SAMPLED_ROWS))
    rows = [row_text(data.row(number)) for number in numbers]
    prompts = [str(data.prompt(number)) for number in numbers[:TOKENIZED_ROWS]]
    tokens = model.tokenizer(prompts, verbose=False)["input_ids"]
    found = code_fingerprints(job) | {
        "data": _hash(data.fingerprint(), rows, _answer_columns(data), [each.weight for each in job.data.mix or ()]),
        "tokenizer": _hash(ids_fingerprint(model.tokenizer), tokens, sorted(model.stop_tokens)),
        "chat template": _hash(model.tokenizer.chat_template),
    }
    if held_out:
        sizes = [len(part) for part, _ in held_out.parts.values()]
        content = held_out.fingerprint(), held_out.content_fingerprint()
        found["held-out set"] = _hash(content, _answer_columns(held_out), sizes)
    return found


def read_fingerprints(job: Job) -> Fingerprints:
    """The fingerprints of a job whose data and tokenizer haven't been loaded yet."""
    data = load_training_data(job)
    held_out = load_held_out(job)
    return fingerprints_of(job, model_of(job), data, held_out)


def code_fingerprints(job: Job) -> Fingerprints:
    rewards = job.reward.functions or {"": job.reward.function}
    environment = (job.environment.tools, job.environment.factory or job.environment.agent) if job.environment else ()
    return {
        "reward": _hash({name: _code_of(where) for name, where in rewards.items()}),
        "environment": _hash([where and _code_of(where) for where in environment]),
    }


def ids_fingerprint(tokenizer: Any) -> str:
    """Hash the id of every token. Checkpoints store the result, so the formula must never change."""
    return _hash(tokenizer.get_vocab())


def _answer_columns(dataset: Dataset) -> list[str | None]:
    return [part.answer_column for part, _ in dataset.parts.values()]


def _code_of(where: str) -> list[str]:
    """The name in a `FILE.py:NAME`, and the code of that file and of the user's files that it imports.

    The code is parsed and written out again, so comments and layout don't count.
    """
    file, name = split_name(where)
    code: dict[Path, str] = {}
    waiting = [Path(file)]
    packages = takewhile(lambda folder: (folder / "__init__.py").is_file(), Path(file).parents)
    roots = [Path(file).parent, *(package.parent for package in packages)]
    while waiting:
        path = waiting.pop()
        if path in code:
            continue
        try:
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError):  # if the job needs the file, importing it will name the cause
            continue
        code[path] = ast.unparse(tree)
        waiting += _imported_files(tree, path, roots)
    return [name, *sorted(code.values())]


def _imported_files(tree: ast.Module, file: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
            folders = roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
            folders = list(file.parents[node.level - 1 : node.level]) if node.level else roots
        else:
            continue
        for folder in folders:
            for name in names:
                yield from _files_of_module(folder, name)


def _files_of_module(folder: Path, name: str) -> Iterator[Path]:
    for part in filter(None, name.split(".")):
        yield from filter(Path.is_file, (folder / "__init__.py", folder / f"{part}.py", folder / part / "__init__.py"))
        folder /= part


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
