import json
import math
import pickle

import pytest

from controller.decision import Check
from tests.trimtab.commands import ROOT
from trimtab.errors import InputError
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.reading import iter_records
from trimtab.records.recorded_steps import read_steps
from trimtab.records.step_record import StepRecord


@pytest.mark.parametrize(("file", "kind"), [("steps.jsonl", StepRecord), ("decisions.jsonl", DecisionRecord)])
def test_every_record_of_both_releases_is_read_with_nothing_lost(file, kind):
    lines = [line for path in ROOT.glob(f"tests/release/*/*/{file}") for line in iter_records(path)]
    assert len(lines) > 100
    for line in lines:
        written = json.loads(json.dumps(kind.from_json(line).to_json()))
        if line.get("check"):  # the fields that a check has gained since have their defaults
            line["check"] = Check._field_defaults | line["check"]
        assert written == line


def test_absent_stays_absent_and_null_stays_null():
    step = StepRecord.from_json({"step": 1, "ess": None, "kl": math.nan, "of_a_later_release": 1})
    assert step.to_json() == {"step": 1, "ess": None, "kl": None}
    assert (step.entropy, step.number("train_s")) == (None, None)
    assert pickle.loads(pickle.dumps(step)) == step


def test_a_missing_field_is_named_and_a_misspelt_one_is_refused():
    with pytest.raises(InputError, match="has no groups"):
        StepRecord.from_json({"step": 1, "groups": None}).groups  # noqa: B018
    with pytest.raises(TypeError, match="grups"):
        StepRecord(grups=1)
    with pytest.raises(AttributeError, match="grups"):
        StepRecord().number("grups")


@pytest.mark.parametrize(
    ("fields", "cause"), [({"groups": "many"}, "has 'many' in groups"), ({"decode": [{"steps": 1}]}, "has no decode")]
)
def test_a_line_that_was_edited_is_named(tmp_path, fields, cause):
    (tmp_path / "steps.jsonl").write_text(f'{{"step": 1}}\n{json.dumps(fields)}\n')
    with pytest.raises(InputError, match=f"line 2 {cause}"):
        read_steps(tmp_path / "steps.jsonl")


def test_steps_that_were_saved_on_windows_are_read(tmp_path):
    (tmp_path / "steps.jsonl").write_text('{"step": 1}\n{"step": 2}\n', encoding="utf-8-sig", newline="\r\n")
    assert [step.step for step in read_steps(tmp_path / "steps.jsonl")] == [1, 2]
