"""The real `datasets` library, on local folders and on a stand-in for the hub that is served on loopback."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from tests.trimtab.data.hub_server import serving
from trimtab.data.dataset import load_dataset
from trimtab.data.sources import resolve_source
from trimtab.errors import InputError

CARD = """---
configs:
- {config_name: typed, data_files: [{split: train, path: typed/train-*}, {split: test, path: typed/test.csv}]}
- {config_name: small, data_files: [{split: dev, path: typed/test.csv}]}
---
"""
ROW = {"question": "?", "answer": "042"}
CLIENT = """
import json, sys
from trimtab.errors import InputError
from trimtab.data.dataset import load_dataset

def loopback_only(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print(json.dumps(f"asked for {arguments[0]}"))
        raise OSError("only loopback is allowed")

sys.addaudithook(loopback_only)
for name, subset, split in json.loads(sys.argv[1]):
    try:
        dataset = load_dataset(name, None, None, subset, split)
        print(json.dumps([dataset.answer(row) for row in range(len(dataset))]))
    except InputError as error:
        print(json.dumps(str(error)))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    files = {
        "README.md": CARD.encode(),
        "typed/train-0.csv": b"question,answer\n?,007\n",
        "typed/train-1.csv": b"question,answer\n?,1.50\n",
        "typed/test.csv": b"question,answer\n?,NA\n",
        "../zipped/dev.jsonl.gz": gzip.compress(json.dumps(ROW).encode()),
        "../packed/train.parquet": b"",
    }
    for name, content in files.items():
        (tmp_path / "sums" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sums" / name).write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROW]), tmp_path / "packed/train.parquet")
    return tmp_path / "sums"


def answers(source, subset=None, split=None):
    dataset = load_dataset(str(source), None, None, subset, split)
    return [dataset.answer(row) for row in range(len(dataset))]


def test_a_folder_with_subsets_and_splits(folder):
    assert answers(folder, "typed") == ["007", "1.50"]
    assert answers(folder, "typed", "test") == answers(folder, "small") == ["NA"]
    assert answers(folder.with_name("zipped")) == answers(folder.with_name("packed")) == ["042"]


@pytest.mark.parametrize(("ending", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_keeps_its_cells_as_typed(folder, ending, library):
    (packed := folder.with_name("compressed")).mkdir()
    (packed / f"train.csv.{ending}").write_bytes(library.compress(b"question,answer\n?,007\n?,1.10\n"))
    assert answers(packed) == ["007", "1.10"]


@pytest.mark.parametrize(
    ("inner", "subset", "split", "cause"),
    [
        ("", None, None, "'typed', 'small'.*set data.subset"),
        ("", "typo", None, "'typo'.*'typed'.*set data.subset"),
        ("", "typed", "dev", "no split 'dev'; set data.split to one of 'train', 'test'"),
        ("typed/test.csv", None, "test", "single file"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(folder, inner, subset, split, cause):
    with pytest.raises(InputError, match=cause):
        answers(folder / inner, subset, split)


def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    datasets.DatasetDict(test=datasets.Dataset.from_list([ROW])).save_to_disk(tmp_path)
    assert answers(tmp_path) == answers(tmp_path / "test") == ["042"]


def test_a_hub_name_asks_only_the_hub_and_then_works_offline(folder, tmp_path):
    def client(*choices, **settings):
        env = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "*"} | settings
        command = [sys.executable, "-c", CLIENT, json.dumps(choices)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    with serving(folder.parent) as endpoint:
        *found, missing = client(
            ("owner/sums", "typed", None), ("owner/packed", None, "train"), ("owner/typo", None, None)
        )
    assert found == [["007", "1.50"], ["042"]]
    assert "owner/typo" in missing and "doesn't exist" in missing
    assert client(("owner/packed", None, None), HF_HUB_OFFLINE="1") == [["042"]]


@pytest.mark.parametrize("name", ["openai/gsm8k", "BytedTsinghua-SIA/DAPO-Math-17k", "a/b-v1.5", "a/math.v2"])
def test_a_hub_name_stays_as_it_is(tmp_path, name):
    assert resolve_source(name, tmp_path) == name


@pytest.mark.parametrize("typo", ["trian.jsonl", "train", "data/train", "dta/a.csv", "dta/a.jsnol", "./a/b", "a/b/c"])
def test_a_mistyped_file_never_goes_to_the_hub(tmp_path, monkeypatch, typo):
    monkeypatch.setitem(sys.modules, "datasets", None)
    (tmp_path / "data").mkdir()
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(InputError, match=r"^there is no file" + ".*did you mean train.jsonl" * (typo == "trian.jsonl")):
        answers(resolve_source(typo, tmp_path))
