"""Times loading a million prompts and refusing oversized files: `python -m benchmarks.inputs [ROWS]`."""

import csv
import json
import multiprocessing
import random
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.tables import print_table
from benchmarks.timed_process import Usage, timed_python
from trimtab.config.shipped import write_example

LOAD = "import sys; from trimtab.data.dataset import load_dataset; load_dataset(sys.argv[1], None, None)"
DATA = ("prompts.jsonl", "prompts.csv", "prompts.parquet", "verl.parquet")
OVER_THE_LIMITS = {
    "huge.jsonl": "a file of 33 GiB",
    "long.jsonl": "a row of 100 MiB",
    "deep.jsonl": "a row nested 100,000 deep",
    "bomb.parquet": "Parquet that unpacks to 1 TB",
}
MAX_PROMPT_TOKENS = 400


def rows(count: int) -> Iterator[dict[str, Any]]:
    """Yields sums of 240 bytes on average, each byte one token for the quickstart's model. 1 in 100 is too long."""
    rng = random.Random(0)
    terms = "+".join(rng.choices("0123456789", k=1_000_000))
    for number in range(count):
        start = 2 * rng.randrange(990_000)
        length = 599 if number % 100 == 99 else 2 * rng.randrange(60, 177) + 1
        yield {"prompt": terms[start : start + length] + "=", "answer": str(number % 10)}


def in_verl_schema(number: int, row: dict[str, Any]) -> dict[str, Any]:
    return {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": row["answer"]},
        "extra_info": {"split": "train", "index": number, "question": row["prompt"]},
    }


def write_parquet(path: Path, records: Iterator[dict[str, Any]]) -> None:
    import pyarrow.parquet

    batches = [pyarrow.Table.from_pylist(some) for some in iter(lambda: list(islice(records, 50_000)), [])]
    pyarrow.parquet.write_table(pyarrow.concat_tables(batches), path)


def write_files(folder: Path, count: int) -> None:
    import pyarrow.parquet

    with (folder / "prompts.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows(count))
    with (folder / "prompts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "answer"), *(row.values() for row in rows(count))])
    write_parquet(folder / "prompts.parquet", rows(count))
    write_parquet(folder / "verl.parquet", (in_verl_schema(*each) for each in enumerate(rows(count))))
    with (folder / "huge.jsonl").open("w") as file:
        file.truncate(33 * 2**30)
    (folder / "long.jsonl").write_text(json.dumps({"prompt": "1" * 100 * 2**20}))
    (folder / "deep.jsonl").write_text('{"prompt": ' + "[" * 100_000 + "]" * 100_000 + "}")
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 1_000_000, ["1" * 1_000_000])
    bomb = pyarrow.table({"prompt": repeated})
    pyarrow.parquet.write_table(bomb, folder / "bomb.parquet", store_schema=False, compression="zstd")


def dry_run(job: Path, data: Path, status: int = 0) -> Usage:
    options = (f"--set=data.path={data}", f"--set=data.max_prompt_tokens={MAX_PROMPT_TOKENS}")
    return timed_python("-m", "trimtab", "run", job, "--dry-run", *options, status=status)


def load_row(job: Path, data: Path) -> list[str]:
    size = f"{data.stat().st_size / 2**20:.1f} MiB"
    return [data.name, size, *timed_python("-c", LOAD, data).cells(), *dry_run(job, data).cells()]


def refusal_row(job: Path, data: Path) -> list[str]:
    usage = dry_run(job, data, status=2)
    if "limit" not in usage.output:
        raise SystemExit(usage.output)
    return [OVER_THE_LIMITS[data.name], *usage.cells()]


def chat_job(folder: Path) -> Path:
    """Writes the quickstart job, adding a chat template for verl's messages and a longer context."""
    write_example("quickstart", folder)
    (folder / "model/chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }}{% endfor %}")
    config = folder / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 1024}))
    return folder / "job.toml"


def main(count: Annotated[int, Argument(metavar="ROWS")] = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Write the files in another process, because a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write_files, args=(folder, count))
        writer.start()
        writer.join()
        job = chat_job(folder / "job")
        table = [load_row(job, path) for path in (job.with_name("train.jsonl"), *(folder / file for file in DATA))]
        print_table(["file", "size", "load", "peak memory", "`--dry-run`", "peak memory"], table)
        refusals = [refusal_row(job, folder / file) for file in OVER_THE_LIMITS]
        print_table(["`--dry-run` on", "refused in", "peak memory"], refusals)


if __name__ == "__main__":
    run_command(__doc__, main)
