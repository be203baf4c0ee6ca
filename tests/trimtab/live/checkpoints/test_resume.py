"""One run that is killed, damaged, stopped and resumed, on other slots each time; and one that fills its disk."""

import json
import shutil
import signal
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks.mishaps import contents, narrower_model, tear
from controller.policy import Policy
from tests.trimtab.commands import Command, records, settings, trimtab, wait_for_steps
from trimtab.config.shipped import write_example
from trimtab.live.checkpoints.resume import folder_to_resume
from trimtab.records.run_folder import RunFolder

ROWS = 100


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    write_example("quickstart", folder)
    rows = (folder / "train.jsonl").read_text().splitlines(True)
    (folder / "train.jsonl").write_text("".join(rows[:ROWS]))
    (folder / "held-out.jsonl").write_text("".join(rows[-48:]))
    out, told = folder / "out", SimpleNamespace(folder=folder, out=folder / "out")
    keys = settings(
        train__max_groups=3 * ROWS,
        train__learning_rate=1e-4,
        train__checkpoint_every_steps=3,
        start__batch_groups=6,
        train__keep_checkpoints=3,
        eval__path="held-out.jsonl",
        eval__every_steps=10,
        cluster__cpu_share=1.0,
    )
    told.arguments = ("run", folder / "job.toml", f"--out={out}", "--resume", "--json", *keys)
    (folder / "policy.toml").write_text("batch_groups = { min = 5, max = 8 }")

    first = Command(
        *told.arguments,
        f"--policy={folder}/policy.toml",
        *settings(cluster__slots=2, cluster__weight_sync="broadcast"),
        cold=True,
    )
    wait_for_steps(first, out, 3)
    told.rival = trimtab(*told.arguments)
    wait_for_steps(first, out, 13)  # checkpoint 9 is whole before checkpoint 12 begins
    told.survivors = first.kill_and_find_survivors()
    told.start = (out / "start.npz").read_bytes()

    *_, whole, corrupt, torn = sorted((out / "checkpoints").glob("step-??????"))
    told.whole = int(whole.name.removeprefix("step-"))
    with next(torn.glob("*.distcp")).open("r+b") as file:
        file.truncate(1000)
    with next(corrupt.glob("*.distcp")).open("r+b") as file:
        file.seek(file.seek(0, 2) // 2)
        file.write(bytes(5000))
    tear(out)
    told.before, lines = records(out / "evals.jsonl"), (out / "steps.jsonl").read_text().splitlines()
    told.kept = lines[: told.whole]

    told.second = Command(*told.arguments, *settings(cluster__slots=1, start__trainers=7))
    wait_for_steps(told.second, out, len(lines) + 2)
    told.second.process.send_signal(signal.SIGTERM)
    told.stopped_at = told.second.wait().json["steps"]
    told.last = trimtab(*told.arguments, *settings(cluster__slots=3))
    assert told.last.status == 0, told.last.stderr
    told.steps = records(out / "steps.jsonl")
    return told


def test_no_process_outlives_a_driver_that_is_killed(story):
    assert story.survivors == []


def test_a_run_folder_is_never_shared_or_overwritten(story):
    assert story.rival.status == 2
    assert "another run is using" in story.rival.stderr
    fresh = trimtab(*(argument for argument in story.arguments if argument != "--resume"))
    assert (fresh.status, "--resume" in fresh.stderr) == (2, True)


def test_torn_and_corrupt_checkpoints_fall_back_to_the_one_before(story):
    assert story.second.stderr.count("is damaged") == 2
    assert f"Going on from step {story.whole}," in story.second.stderr
    assert (story.out / "steps.jsonl").read_text().splitlines()[: story.whole] == story.kept
    *spared, _, _, latest = sorted(story.out.glob("checkpoints/step-??????/run.json"))
    doubted = json.loads(latest.read_text())["progress"]["controller"]["signals"]["health"]["doubted_steps"]
    assert len(spared) <= (2 if doubted else 0)


def test_sigterm_checkpoints_the_very_step_that_it_stops_at(story):
    assert (story.second.status, story.second.json["status"]) == (130, "interrupted")
    assert f"Going on from step {story.stopped_at}, on 3 slots" in story.last.stderr


def test_each_step_is_recorded_once_and_each_prompt_is_trained_once_an_epoch(story):
    assert [step["step"] for step in story.steps] == list(range(1, story.last.json["steps"] + 1))
    assert [each["step"] for each in records(story.out / "decisions.jsonl")] == list(range(1, len(story.steps)))
    assert Counter(row for step in story.steps for row in step["prompt_ids"]) == dict.fromkeys(range(ROWS), 3)
    assert story.last.json["groups"] == {"issued": 300, "trained": 300, "dropped": 0, "failed": 0, "outstanding": 0}
    assert {step["trainers"] + step["samplers"] for step in story.steps} == {1, 2, 3}
    assert [step["time_s"] for step in story.steps] == sorted(step["time_s"] for step in story.steps)


def test_the_distance_is_still_measured_from_the_first_start(story):
    assert (story.out / "start.npz").read_bytes() == story.start
    assert story.steps[-1]["kl_from_start"] > 1e-3


def test_staleness_and_the_controller_carry_on_from_where_they_were(story):
    after = story.steps[story.stopped_at]
    assert after["noise_scale_groups"] is not None
    assert all(5 <= step["batch_groups"] <= 8 for step in story.steps)
    assert (
        after["batch_groups"] == records(story.out / "decisions.jsonl")[story.stopped_at - 1]["after"]["batch_groups"]
    )
    assert max(step["staleness_max"] for step in story.steps) <= max(step["max_staleness"] for step in story.steps)


def test_the_held_out_set_is_scored_from_start_to_end_and_shows_the_learning(story):
    evals, summary = records(story.out / "evals.jsonl"), story.last.json
    assert (evals[0]["step"], evals[-1]["step"], evals[-1]["last_step"]) == (0, summary["steps"], summary["steps"])
    assert len(evals) > 2
    assert {each["prompts"] for each in evals} == {48}
    assert summary["eval_reward_last"] > summary["eval_reward_first"] + 0.2


def test_other_data_and_a_later_format_are_refused_and_nothing_is_lost(story, tmp_path):
    copy = shutil.copytree(story.out, tmp_path / "copy")
    other = trimtab(*story.arguments, f"--out={copy}", *settings(data__path="held-out.jsonl"))
    assert (other.status, "the data was 100 prompts" in other.stderr) == (2, True)
    state = sorted(copy.glob("checkpoints/step-??????/run.json"))[-1]
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 2}))
    assert "upgrade Trimtab" in trimtab(*story.arguments, f"--out={copy}").stderr
    assert state.exists()
    for name in ("steps.jsonl", "summary.json", "job.toml"):
        assert (copy / name).read_bytes() == (story.out / name).read_bytes()


def test_a_full_disk_gives_a_clear_error_and_leaves_the_last_checkpoint_whole(job, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["unshare", "-m", "mount", "-t", "tmpfs", "none", disk], capture_output=True).returncode:
        pytest.skip("a small disk needs the right to mount")
    on_small_disk = 'mount -t tmpfs -o size=7m none "$0" && "$@"; status=$?; cp -r "$0/out" "$0/.."; exit $status'
    keys = settings(cluster__slots=1, train__checkpoint_every_steps=2)
    command = trimtab(
        "run", job, f"--out={disk}/out", "--json", *keys, through=("unshare", "-m", "sh", "-c", on_small_disk, disk)
    )
    assert (command.status, command.json["status"]) == (1, "failed")
    assert "can't write a checkpoint" in command.json["error"]
    assert "step-000002 is whole" in command.json["error"]
    (kept,) = (tmp_path / "out/checkpoints").iterdir()
    files = json.loads((kept / "run.json").read_text())["files"]
    assert {name: (kept / name).stat().st_size for name in files} == files


def test_another_architecture_is_refused_and_no_file_changes(story, tmp_path):
    copy = shutil.copytree(story.out, tmp_path / "copy")
    (max(copy.glob("checkpoints/step-??????")) / "run.json").write_text("{")
    before, other = contents(copy), narrower_model(story.folder / "model", tmp_path / "other")
    command = trimtab(*story.arguments, f"--out={copy}", *settings(model__name=other))
    assert (command.status, "which was (128, 256) and is now (128, 128)" in command.stderr) == (2, True)
    assert contents(copy) == before


def test_a_resume_with_another_reward_and_held_out_set_compares_nothing_and_deletes_nothing(story, tmp_path):
    copy, before = shutil.copytree(story.out, tmp_path / "copy"), story.last.json
    backup = contents((copy / "model").rename(copy / "model.old"))
    reward = (story.folder / "rewards.py").read_text().replace("return float(", "return -5 + float(")
    (tmp_path / "rewards.py").write_text(reward)
    (tmp_path / "held-out.jsonl").write_text("".join((story.folder / "held-out.jsonl").open().readlines()[:8]))
    keys = settings(reward__function=tmp_path / "rewards.py:score", eval__path=tmp_path / "held-out.jsonl")
    keys += settings(cluster__slots=1, train__max_groups=3 * ROWS + 64, train__learning_rate=1e-5)
    command = trimtab(*story.arguments, f"--out={copy}", *keys)
    assert command.status == 0, command.stderr
    summary, (*earlier, resume) = command.json, records(copy / "resumes.jsonl")
    assert [(each["step"], each["comparable"]) for each in earlier] == [(story.whole, True), (story.stopped_at, True)]
    assert (resume["step"], resume["comparable"]) == (summary["scores_since_step"], False) == (before["steps"], False)
    assert resume["changed"]["train.learning_rate"] == [1e-4, 1e-5]
    assert {"reward", "held-out set"} <= resume["changed"].keys()
    assert not any(step["collapsed"] for step in records(copy / "steps.jsonl"))
    assert all(-5 <= summary[f"{kind}reward_{end}"] <= -4 for kind in ("", "eval_") for end in ("first", "last"))
    assert before["best_step"] in summary["kept_steps"] and summary["best_step"] >= before["steps"]
    assert contents(copy / "model.old") == backup


@pytest.mark.slow
def test_a_resume_that_is_refused_only_as_its_tensors_load_changes_nothing_but_its_logs(story, tmp_path):
    copy = shutil.copytree(story.out, tmp_path / "copy", ignore=shutil.ignore_patterns("*.damaged-*"))
    *older, latest = sorted(copy.glob("checkpoints/step-??????"))
    for folder in older:
        shutil.rmtree(folder)
    (state := latest / "run.json").write_text(json.dumps(json.loads(state.read_text()) | {"checksum": 1}))

    def outside_logs():
        return {path: digest for path, digest in contents(copy).items() if path.parent.name != "logs"}

    before, command = outside_logs(), trimtab(*story.arguments, f"--out={copy}", *settings(cluster__slots=1))
    assert (command.status, "no usable checkpoint" in command.stderr, outside_logs()) == (2, True, before)


def test_a_trained_model_with_no_checkpoint_is_never_trained_over(story, tmp_path):
    copy = shutil.copytree(story.out, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    tear(copy)
    command = trimtab(*story.arguments, f"--out={copy}")
    assert (command.status, "would overwrite its trained model" in command.stderr) == (2, True)


def test_a_start_value_that_a_resume_cant_use_is_named_and_blocks_nothing(story):
    assert any(each.startswith("start.trainers = 7 is ignored") for each in story.second.json["warnings"])


def test_a_job_resumes_only_a_run_of_its_own_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("exp-20260101-120000", "exp-2-20260102-120000"):
        RunFolder(tmp_path / "runs" / name, Policy(), Policy()).close({})
        (tmp_path / "runs" / name / "job.toml").write_text("[model]")
    assert folder_to_resume(tmp_path / "exp.toml", None, "exp").name == "exp-20260101-120000"
