"""What the checks make of data as public files have it, and of a held-out set that can't give a true score."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from trimtab.data.dataset import Dataset, load_dataset
from trimtab.errors import InputError
from trimtab.live.launch import dry_run

TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}"
    "{% endfor %};{% endfor %}"
)
PICTURE = {"bytes": b"\x89PNG", "path": None}


def said(role, content):
    return {"role": role, "content": content}


def saved(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


@pytest.fixture
def check(job):
    (job.parent / "model/chat_template.jinja").write_text(TEMPLATE)
    (job.parent / "rewards.py").write_text("def score(response):\n    return len(response)")

    def check(rows, *overrides, name="rows.jsonl", held_out=None):
        if held_out:
            overrides += (f"eval.path={saved(job.with_name('held-out.jsonl'), held_out)}",)
        return dry_run(job, None, [f"data.path={saved(job.with_name(name), rows)}", *overrides])

    return check


@pytest.mark.parametrize(
    ("name", "column", "blank", "media"),
    [
        ("a.parquet", "images", [], [PICTURE]),
        ("a.parquet", "image", None, PICTURE),
        ("a.parquet", "audio", None, {"array": [0.0, 0.5], "sampling_rate": 16000}),
        ("a.jsonl", "videos", [], [{"video": "file:///clips/a.mp4", "fps": 2}]),
        ("a.jsonl", "Image", "", "data:image/png;base64,iVBOR"),
        ("a.jsonl", "images", "[]", "['shapes/1.JPG']"),
    ],
)
def test_media_that_the_model_would_not_see_is_refused_in_any_row(tmp_path, name, column, blank, media):
    rows = [{"prompt": "How long is AB?", column: blank}] * 150
    assert len(load_dataset(saved(tmp_path / name, rows), None, None)) == 150
    with pytest.raises(InputError, match=f"row 150 .* has media in '{column}'"):
        load_dataset(saved(tmp_path / name, [*rows, rows[0] | {column: media}]), None, None)


def test_a_containers_image_is_no_picture_and_a_picture_under_another_name_is_named(check):
    assert check([{"prompt": "1=", "image": "python:3.11-slim"}])["warnings"] == []
    (warning,) = check([{"prompt": "1=", "decoded_image": PICTURE}], name="a.parquet")["warnings"]
    assert "never sees the media in 'decoded_image'" in warning


def history(arguments):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"prompt": [said("user", "1="), {"role": "assistant", "tool_calls": [call]}, said("tool", "2")]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_call_in_the_history_needs_no_content_and_has_only_its_own_arguments(check, name):
    result = check([history({"peak": 1}), history({"lake": 2})], name=name)
    assert result["first_prompt"][1] == history({"peak": 1})["prompt"][1] | {"content": ""}
    assert '{"peak": 1};2;' in result["rendered_prompt"]


def test_a_null_argument_that_was_written_stays(tmp_path):
    dataset = load_dataset(saved(tmp_path / "a.jsonl", [history({"peak": None})]), None, None)
    assert dataset.prompt(0)[1]["tool_calls"][0]["function"]["arguments"] == {"peak": None}


@pytest.mark.parametrize("as_cell", [list, json.dumps])
def test_messages_that_add_a_system_prompt_are_used_unless_they_hold_the_answer(check, as_cell):
    chat = [said("system", "00"), said("user", "1=")]
    result = check([{"prompt": "1=", "messages": as_cell(chat)}])
    assert (result["prompt_column"], result["rendered_prompt"], result["warnings"]) == ("messages", "00;1=;", [])
    answered = check([{"prompt": "1=", "messages": as_cell([*chat, said("assistant", "2")])}])
    assert answered["rendered_prompt"] == "1=;"
    assert ['set data.prompt_column = "messages"' in warning for warning in answered["warnings"]] == [True]


def test_messages_that_add_nothing_or_only_the_answer_are_passed_over():
    for chat in ([said("user", "1=")], [said("user", "1="), said("assistant", "2")]):
        assert Dataset("", [{"problem": "1=", "messages": chat}], None, None).prompt(0) == "1="


@pytest.mark.parametrize("row", [{"environment": "rhyme"}, {"prompt": " "}, {"prompt": [said("user", "")]}])
def test_only_rows_for_an_environment_may_have_no_prompt(row):
    assert Dataset("", [row], None, None, prompts_optional=True).prompt(0) == [said("user", "")]
    with pytest.raises(InputError):
        Dataset("", [row], None, None)


def test_with_no_prompt_column_the_text_of_reset_is_the_prompt(check, job):
    job.with_name("env.py").write_text(
        "class Sum:\n    def reset(self, left, **_):\n        return f'{left}+1='\n"
        "    def get_reward(self):\n        return 1.0\n"
    )
    result = check([{"left": 4}], "environment.factory=env.py:Sum", held_out=[{"left": 5}])
    assert (result["prompt_column"], result["rendered_prompt"], result["warnings"]) == (None, "4+1=;", [])


def sums(numbers, form=str):
    return [{"prompt": form(f"{number}=")} for number in numbers]


@pytest.mark.parametrize(
    ("held_out", "warning"),
    [
        (sums(range(20, 30)), None),
        (sums(range(20)), "All the 20 prompts drawn from the held-out set are in the training data"),
        (sums(range(17, 27), lambda text: [said("system", "0"), said("user", text)]), "3 of the 10 prompts"),
        (sums([20, *(10**40 + each for each in range(19))]), "19 are longer than data.max_prompt_tokens (20)"),
        (sums([20, 10**40]), "Its scores will leave them out"),
    ],
    ids=["apart", "the same", "overlapping", "mostly too long", "half too long"],
)
def test_a_held_out_set_that_cannot_give_a_true_score_is_not_in_order(check, held_out, warning):
    warnings = check(sums(range(20)), "data.max_prompt_tokens=20", held_out=held_out)["warnings"]
    assert [warning in each for each in warnings] == ([True] if warning else [])
