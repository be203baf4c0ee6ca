"""Reading a run folder in each state that it can be found in."""

import fcntl

import pytest

from tests.trimtab.report.folders import SUMMARY, change, reported, steps, write_run
from trimtab.errors import InputError
from trimtab.report.run import load_runs


def load(path):
    return load_runs([path])[0]


@pytest.mark.parametrize("old_summary", [None, SUMMARY | {"status": "interrupted"}])
def test_a_run_is_live_while_its_lock_is_held(tmp_path, old_summary):
    folder = write_run(tmp_path / "run", old_summary)
    ended = "interrupted" if old_summary else "crashed"
    assert load(folder).status == ended
    assert not (folder / "lock").exists()
    with (folder / "lock").open("w") as lock:
        assert load(folder).status == ended
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which fails if the report kept the lock
        assert reported(tmp_path, folder)[0]["findings"]["Outcome"].startswith("Still running, after 40 steps")
    assert load(folder).status == ended


@pytest.mark.parametrize("cut", [b'{"step": 41, "ti', b'{"step": 41, "what": "\xe2\x82', b"\0" * 50])
def test_a_cut_last_line_is_left_out_without_a_warning(tmp_path, cut):
    folder = write_run(tmp_path / "run", None, decisions=[change(40, trainers=2), change(41, trainers=3)])
    for name in ("steps", "decisions", "samples", "evals", "faults"):
        with (folder / f"{name}.jsonl").open("ab") as file:
            file.write(cut)
    run = load(folder)
    assert (len(run.steps), [each.step for each in run.decisions], run.notes) == (40, [40], [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops", "is not JSON"),
        ("[1]", "is not a JSON object"),
        ('{"step": 6}', "has no time_s"),
        ('{"step": 6, "time_s": 6, "ess": "high"}', "has 'high' in ess"),
        ('{"step": 6, "time_s": 1e999}', "has inf in time_s"),
    ],
)
def test_a_damaged_line_is_named_and_the_rest_is_read(tmp_path, line, cause):
    file = write_run(tmp_path / "run") / "steps.jsonl"
    lines = file.read_text().splitlines()
    file.write_text("\n".join([*lines[:5], line, *lines[6:]]))
    run = load(file.parent)
    assert len(run.steps) == 39
    assert run.notes == [f"1 of the lines of steps.jsonl could not be read: line 6 {cause}."]


def test_steps_taken_again_replace_the_lost_ones_on_one_clock(tmp_path):
    again = [step | {"time_s": step["time_s"] - 10} for step in steps([1.0] * 30, reward_mean=1.0)[10:]]
    decisions = [change(15, trainers=2), change(11, trainers=3)]
    run = load(write_run(tmp_path / "run", steps=steps([1.0] * 20) + again, decisions=decisions))
    assert run.column("step").tolist() == run.time_s.tolist() == list(range(1, 31))
    assert run.column("reward_mean")[10] == 1
    assert [each.step for each in run.decisions] == [11]


def test_folders_of_one_name_are_told_apart(tmp_path):
    first, second, third = (write_run(tmp_path / name) for name in ("a/run", "b/run", "b/other"))
    assert [run.name for run in load_runs([first, second, third, first])] == ["a/run", "b/run", "other"]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("summary.json", '{"format_version": 2}', "upgrade Trimtab"),
        ("steps.jsonl", '{"loss": 1}\n', "holds no step that Trimtab wrote: line 1 has no step"),
    ],
)
def test_files_that_trimtab_did_not_write_are_refused(tmp_path, file, text, cause):
    (write_run(tmp_path / "run") / file).write_text(text)
    with pytest.raises(InputError, match=cause):
        load(tmp_path / "run")


@pytest.mark.parametrize(
    ("path", "cause"), [("none", "no folder"), (".", "did you mean .*run"), ("run/steps.jsonl", "is a file")]
)
def test_what_is_not_a_run_folder_is_refused(tmp_path, path, cause):
    write_run(tmp_path / "run")
    with pytest.raises(InputError, match=cause):
        load(tmp_path / path)


@pytest.mark.parametrize("line", ['{"step": 5}', '{"step": "5", "comparable": false}'])
def test_a_damaged_record_of_a_resume_doesnt_stop_the_report(tmp_path, line):
    folder = write_run(tmp_path / "run")
    (folder / "resumes.jsonl").write_text(line + "\n")
    assert reported(tmp_path, folder)[0]["steps"] == 40
