import csv
import json
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.trimtab.commands import ROOT
from trimtab.data import json_rows
from trimtab.data.dataset import Dataset, load_dataset, require_answers
from trimtab.data.tables import read_rows
from trimtab.errors import InputError

PAIRS = [('Café, "two"\nlines?', "007"), ("b; c", "1,000")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Café, ""two""\nlines?",007\nb; c,"1,000"\n'


def public(name):
    if not (path := ROOT.parent / "shared/data/gsm8k" / name).exists():
        pytest.skip("the public data is not beside this checkout")
    return path


def pairs_in(path, prompt_column=None, answer_column=None):
    dataset = load_dataset(str(path), prompt_column, answer_column)
    require_answers(dataset)
    return [(dataset.prompt(row), dataset.answer(row)) for row in range(len(dataset))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.jsonl", ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.jsonl", b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True))),
        ("a.csv", CSV.encode("utf-32")),
        ("a.csv", f"```csv\n{CSV}```\n".encode()),
        ("a.csv", f"sep=,\r\n{CSV}question,answer\r\n".encode("utf-16-le")),
        ("a.csv", ("Saved,Monday\n\n" + CSV.replace("r\n", "r,id\n").replace("7\n", "7,1\n")[:-1] + ",2").encode()),
        ("A.CSV", f"My prompts,\n\n{CSV.replace('question', 'Question ')},\n".encode()),
        ("a.csv", 'question;answer\n"Café, ""two""\nlines?";007\n"b; c";1,000\n'.encode()),
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert pairs_in(tmp_path / name) == PAIRS
    assert load_dataset(str(tmp_path / name), None, None).fingerprint() == Dataset("", ROWS, None, None).fingerprint()


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("# saved Monday, 9:00\n# by Ann\nid,prompt,answer\n1,a,b\n", ["a"]),
        ("prompt\na; b\nc\nd\n", ["a; b", "c", "d"]),
        (",prompt\n0,a\n1,b\n", ["a", "b"]),
        ('id,prompt\n1,"x;\ny;\nz;"\n', ["x;\ny;\nz;"]),
    ],
)
def test_what_a_cell_holds_is_not_taken_for_the_layout(tmp_path, content, prompts):
    (tmp_path / "a.csv").write_text(content)
    assert [row["prompt"] for row in read_rows(tmp_path / "a.csv")] == prompts


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert pairs_in(tmp_path / "a.parquet") == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", LINES + '{"question": oops}', "line 3"),
        ("a.jsonl", LINES + '{"answer": "1"}', "column 'question' of row 2 .* has None"),
        ("a.jsonl", LINES + '{"question": "?"}', "row 2 .* nothing in 'answer'"),
        ("a.jsonl", '{"text": "?"}', "set data.prompt_column to one of 'text'"),
        ("a.jsonl", '{"prompt": "?"}', "set data.answer_column"),
        ("a.csv", CSV + "a,1,000\n", "line 5: 3 cells under 2 headings"),
        ("a.jsonl", '{"messages": [{"role": "Assistant ", "content": "4"}]}', "remove that turn"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": ""}]}', "only empty messages"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "an image"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "half of a character"),
        ("a.jsonl", LINES + '{"question": "?", "answer": NaN}', "row 2 .* nothing in 'answer'"),
        ("a.jsonl", LINES + '{"question": "cut sho', "line 3"),
        ("a.jsonl", LINES + '"text"', "line 3.*should be an object"),
        ("a.jsonl", LINES + '{"answer": ' + "1" * 5000 + "}", "line 3.*digits"),
        ("a.jsonl", LINES + "\0", "line 3"),
        ("a.csv", CSV * 9 + "\0", "line 37 has a NUL"),
        ("a.csv", "\x01\x02\x03", "has no rows"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.parquet", "text", "not a readable Parquet file"),
        ("a.xlsx", "", "can't tell the format"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        pairs_in(tmp_path / name)


def test_a_damaged_utf8_file_is_not_read_as_windows_1252(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES.encode() + LINES.encode("cp1252"))
    with pytest.raises(InputError, match="line 3"):
        pairs_in(tmp_path / "a.jsonl")


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=40)
@given(st.lists(st.dictionaries(TEXT, VALUES, max_size=3), min_size=1, max_size=3), st.integers(1, 40), st.booleans())
def test_json_reads_the_same_wherever_a_chunk_ends(tmp_path_factory, rows, chunk, as_list):
    path = tmp_path_factory.getbasetemp() / "chunks.json"
    path.write_text(json.dumps(rows, indent=1) if as_list else "\n".join(map(json.dumps, rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "CHUNK_CHARACTERS", chunk)
        assert read_rows(path) == rows


@given(st.lists(st.tuples(TEXT.filter(str.strip), TEXT), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_csv_cells_stay_as_typed(tmp_path_factory, pairs, delimiter):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "answer"), *pairs])
    assert [(row["prompt"], row["answer"]) for row in read_rows(path)] == pairs


def test_each_answer_keeps_its_own_type(tmp_path):
    answers = [0, 7, 7.5, 10**30, False, "2024-01-01", "007", ["a", "b"]]
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "?", "answer": answer} for answer in answers]))
    assert [repr(answer) for _, answer in pairs_in(tmp_path / "a.json")] == list(map(repr, answers))
    assert Dataset("", [{"prompt": "?", "answer": Decimal("1.50")}], None, None).answer(0) == "1.50"


def test_verls_schema_reads_the_same_from_parquet_and_flattened_into_csv(tmp_path):
    chats = [[{"role": "user", "content": "It's?"}], [{"role": "user", "content": "!", "name": "Ann"}]]
    rows = [
        {"prompt": chat, "reward_model": {"ground_truth": "007"}, "extra_info": {"answer": "long"}} for chat in chats
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        header = ("prompt", "reward_model.ground_truth", "extra_info.answer")
        csv.writer(file).writerows([header, (repr(chats[0]), "007", "long"), (json.dumps(chats[1]), "007", "long")])
    for path in (tmp_path / "a.parquet", tmp_path / "a.csv"):
        assert pairs_in(path) == [(chat, "007") for chat in chats]
        assert pairs_in(path, answer_column="extra_info.answer")[0][1] == "long"
        assert load_dataset(str(path), None, None).fingerprint() == Dataset("", rows, None, None).fingerprint()
    with pytest.raises(InputError, match=r"did you mean 'extra_info\.answer'"):
        pairs_in(tmp_path / "a.parquet", answer_column="extra.answer")


def test_the_fingerprint_follows_the_prompts_and_their_order_and_never_changes():
    def of(*prompts, **columns):
        return Dataset("", [{"prompt": prompt, **columns} for prompt in prompts], None, None).fingerprint()

    chats = [[{"role": role, "content": "ab"}] for role in ("user", "system")]
    assert len({of("a", "b"), of("b", "a"), of("ab"), of("a", "b", "b"), *map(of, chats)}) == 6
    assert of("a", "b") == of("a", "b", answer="1") == "8872fa7b26b0c523"  # checkpoints hold it


def test_the_content_fingerprint_follows_every_cell_but_not_the_order_of_columns():
    def of(**row):
        return Dataset("", [row], None, None).content_fingerprint()

    assert of(prompt="a", answer="1") == of(answer="1", prompt="a", hint=None) != of(prompt="a", answer="2")


def test_editing_the_file_does_not_change_a_loaded_dataset(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES + '{"question": "?", "hint": 1}')
    dataset = load_dataset(str(tmp_path / "a.jsonl"), None, None)
    (tmp_path / "a.jsonl").write_text("")
    assert dataset.row(1) == ROWS[1] | {"hint": None}


def test_gsm8k_loads_as_it_is():
    pairs = pairs_in(public("train.jsonl"))
    assert len(pairs) == 7473
    assert pairs[0][1].endswith("#### 72")


def test_verls_gsm8k_loads_as_it_is():
    pairs, originals = pairs_in(public("verl_test.parquet")), pairs_in(public("test.jsonl"))
    assert len(pairs) == 1319
    for ((turn,), answer), (question, worked) in zip(pairs, originals, strict=True):
        assert turn["content"].startswith(question)
        assert answer == worked.rpartition("#### ")[2].replace(",", "")
