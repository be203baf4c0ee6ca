import json

import pyarrow
import pyarrow.parquet
import pytest

from controller.policy import Policy
from trimtab.config.settings import load_settings, read_settings
from trimtab.data import parquet_rows, row_store, tables
from trimtab.data.dataset import load_dataset
from trimtab.data.size_limits import GIB, MAX_COLUMNS, MAX_DEPTH, MAX_ROW_BYTES, MIB, TableLimit
from trimtab.data.tables import read_rows
from trimtab.errors import InputError


def load(path):
    return load_dataset(str(path), None, None)


@pytest.mark.parametrize(
    ("read", "name", "size", "limit"),
    [(load, "a.jsonl", 33 * GIB, "32 GiB"), (read_rows, "a.csv", 2 * GIB, "1 GiB"), (read_settings, "a", GIB, "1 MiB")],
)
def test_a_huge_file_is_refused_unread(tmp_path, read, name, size, limit):
    with (tmp_path / name).open("w") as file:
        file.truncate(size)
    with pytest.raises(InputError, match=f"larger than {limit}"):
        read(tmp_path / name)


@pytest.mark.parametrize(("name", "layout"), [("a.jsonl", '{"prompt": "%s"}'), ("a.csv", 'prompt,answer\n"%s",1\n')])
def test_a_row_may_be_large_but_not_huge(tmp_path, name, layout):
    (tmp_path / name).write_text(layout % ("x" * 5 * MIB))
    assert len(load(tmp_path / name).prompt(0)) == 5 * MIB
    (tmp_path / name).write_text(layout % ("x" * (MAX_ROW_BYTES + 1)))
    with pytest.raises(InputError, match="larger than 64 MiB"):
        load(tmp_path / name)
    (tmp_path / name).unlink()


def test_rows_are_counted_as_they_come(tmp_path, monkeypatch):
    monkeypatch.setattr(row_store, "PROMPT_DATA", TableLimit(GIB, 3))
    monkeypatch.setattr(tables, "WHOLE_TABLE", TableLimit(GIB, 3))
    for read in (load, read_rows):
        (tmp_path / "a.csv").write_text("prompt\n" + "x\n" * 3)
        assert len(read(tmp_path / "a.csv")) == 3
        (tmp_path / "a.csv").write_text("prompt\n" + "x\n" * 4)
        with pytest.raises(InputError, match="more than 3 rows"):
            read(tmp_path / "a.csv")


def test_too_many_columns(tmp_path):
    names = ["prompt", *map(str, range(MAX_COLUMNS))]
    (tmp_path / "a.csv").write_text(",".join(names))
    (tmp_path / "a.json").write_text(json.dumps([{name: "x", "prompt": "x"} for name in names]))
    for name in ("a.csv", "a.json"):
        with pytest.raises(InputError, match="more than 10,000 columns"):
            load(tmp_path / name)


@pytest.mark.parametrize(
    ("read", "name", "nested"),
    [
        (load, "a.json", lambda depth: '{"prompt": "x", "a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"),
        (read_settings, "a.toml", lambda depth: "a = " + "[" * (depth - 1) + "]" * (depth - 1)),
        (read_settings, "a.toml", lambda depth: "a" + '."a"' * (depth - 1) + " = 1"),
    ],
)
def test_nesting(tmp_path, read, name, nested):
    (tmp_path / name).write_text(nested(MAX_DEPTH))
    assert len(read(tmp_path / name)) == 1
    for depth in (MAX_DEPTH + 1, 200_000):
        (tmp_path / name).write_text(nested(depth))
        with pytest.raises(InputError, match="nested more than 64 deep"):
            read(tmp_path / name)


def repeated(text, times):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(0, times), [text])


def in_one_row(values):
    return pyarrow.ListArray.from_arrays([0, len(values)], values)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (lambda: pyarrow.nulls(3_000_000), "more than 2,000,000 rows"),
        (lambda: repeated("x" * MIB, 100_000), "unpacks to more than"),
        (lambda: in_one_row(repeated("x" * MIB, 100_000)), "unpacks to more than"),
        (lambda: in_one_row(pyarrow.repeat(pyarrow.scalar(0, "int8"), 9_000_000)), "larger than 64 MiB"),
        (lambda: [nested(70)], "nested more than 64 deep"),
    ],
)
def test_a_small_parquet_file_cannot_unpack_without_bound(tmp_path, monkeypatch, column, cause):
    monkeypatch.setattr(parquet_rows, "ALWAYS_ALLOWED_BYTES", 100 * MIB)
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"prompt": column()}), path, store_schema=False, compression="zstd")
    assert path.stat().st_size < 100_000
    with pytest.raises(InputError, match=cause):
        read_rows(path)


@pytest.mark.parametrize(
    "options",
    [{"row_group_size": 7}, {"use_dictionary": False, "column_encoding": {"prompt": "DELTA_BYTE_ARRAY"}}],
)
def test_parquet_that_merely_packs_well_is_read(tmp_path, options):
    rows = [{"prompt": "x" * 1000, "tags": [{"a": "b"}] * (row % 3), "none": None, "raw": b"\xff"} for row in range(50)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", **options)
    assert read_rows(tmp_path / "a.parquet") == rows


def test_a_message_stays_short_however_much_is_wrong(tmp_path):
    (tmp_path / "a.toml").write_text("".join(f"key{number} = 1\n" for number in range(5000)))
    with pytest.raises(InputError, match=r"and 4,990 more$"):
        load_settings(Policy, tmp_path / "a.toml")
