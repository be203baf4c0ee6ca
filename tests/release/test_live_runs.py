"""The live runs of every release resume, and a live run keeps its JSON keys, metrics and exit statuses."""

import json
import re
import shutil
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

from tests.release import surface
from tests.release.frozen import (
    MADE_IN,
    RELEASES,
    RESUMED_LEARNING_RATE,
    ROWS,
    certain,
    ever_pinned,
    lost,
    lost_of_policy,
    pinned,
    record_keys,
    toml,
)
from tests.trimtab.commands import Command, records, settings
from trimtab.records.comparable_scores import first_reward

WEIGHTS = {"full-run": "model.safetensors", "lora-run": "adapter_model.safetensors"}


@pytest.fixture(scope="module")
def full_run(copy):
    return copy.resumed_full_run


@pytest.fixture(scope="module")
def oldest(copy_of):
    return copy_of(RELEASES[0])


@pytest.fixture(scope="module")
def failed_run(oldest):
    return oldest.failed_run()


@pytest.fixture(scope="module", params=WEIGHTS)
def run(request, copy):
    """`old` is the frozen folder, `new` is its resumed copy, and `step` is the step of the frozen checkpoint."""
    name = request.param
    summary = request.getfixturevalue("full_run")[0] if name == "full-run" else copy.resume_lora_run()
    stored = json.loads((copy.frozen / name / "summary.json").read_text())
    pins = pinned("records", copy.release)
    return SimpleNamespace(
        pin=pins.get("environment", pins["live"]) if name == "lora-run" else pins["live"],
        old=copy.frozen / name,
        new=copy.path / name,
        stored=stored,
        step=stored["steps"],
        summary=summary,
        steps=records(copy.path / name / "steps.jsonl"),
    )


def test_a_run_goes_on_from_its_stored_step_and_keeps_its_records(run):
    assert (run.summary["status"], run.summary["steps"] > run.step) == ("finished", True)
    assert [step["step"] for step in run.steps] == list(range(1, run.summary["steps"] + 1))
    for name in ("steps", "decisions", "samples"):
        assert (run.new / f"{name}.jsonl").read_bytes().startswith((run.old / f"{name}.jsonl").read_bytes())
    # An evaluation that ended after the checkpoint was written moves to logs/.
    kept = [each for file in run.new.glob("**/*evals.jsonl") for each in records(file)]
    assert all(each in kept for each in records(run.old / "evals.jsonl"))
    assert [*run.new.glob("checkpoints/*damaged*"), *run.new.glob("logs/undone-steps*")] == []


def test_the_clocks_and_totals_carry_on(run):
    assert run.steps[run.step]["time_s"] > run.steps[run.step - 1]["time_s"]
    assert run.summary["wall_s"] > run.steps[-1]["time_s"]
    assert run.summary["role_moves"] >= run.stored["role_moves"]
    assert run.summary["reward_first"] == pytest.approx(first_reward(run.old))
    assert run.summary["eval_reward_first"] == pytest.approx(run.stored["eval_reward_first"])


def test_the_ledger_balances_and_each_prompt_is_trained_once_an_epoch(run):
    budget, groups = toml(run.new / "job.toml")["train"]["max_groups"], run.summary["groups"]
    assert (groups["trained"], groups["failed"], groups["outstanding"]) == (budget, 0, 0)
    assert groups["issued"] == groups["trained"] + groups["dropped"]
    trained = Counter(row for step in run.steps for row in step["prompt_ids"])
    assert trained == dict.fromkeys(range(ROWS), budget // ROWS)


def test_training_goes_on_from_the_stored_weights(run):
    old, new = (load_file(folder / "model" / WEIGHTS[folder.name]) for folder in (run.old, run.new))
    assert new.keys() == old.keys()
    moved = max(abs(new[name] - old[name]).max() for name in old)
    assert 0 < moved < 20 * RESUMED_LEARNING_RATE * (run.summary["steps"] - run.step)
    stored_rate = toml(run.old / "job.toml")["train"]["learning_rate"]
    if toml(run.old / "policy.toml")["learning_rate"].get("mode") == "auto":
        stored_rate = run.steps[run.step - 1]["learning_rate"]
    assert moved < stored_rate, "less than one of the stored run's steps"


def test_the_controller_carries_on_from_its_stored_signals(run):
    before = next(each for each in reversed(records(run.old / "decisions.jsonl")) if each["inputs"])
    after = next(each for each in records(run.new / "decisions.jsonl") if each["step"] == run.step + 1)
    counts = {name: signal["samples"] for name, signal in before["inputs"].items() if "samples" in signal}
    assert counts["response_tokens"] > 8
    for name, count in counts.items():
        assert after["inputs"][name]["samples"] >= count, name
    assert after["inputs"]["response_tokens"]["samples"] > counts["response_tokens"]
    assert run.steps[run.step]["predicted_goodput"] > 0, "a new controller has no fitted costs after one step"


def test_the_knobs_carry_on_from_their_stored_values(run):
    checkpoint = max(run.old.glob("checkpoints/*/run.json"))
    stored, first = json.loads(checkpoint.read_text())["progress"], run.steps[run.step]
    assert all(first[knob] == stored["knobs"][knob] for knob in ("batch_groups", "max_staleness", "concurrency"))
    rate = toml(run.new / "job.toml")["train"]["learning_rate"]
    assert first["learning_rate"] == pytest.approx(rate * stored["controller"]["learning_rate_scale"])


def test_the_job_and_the_policy_keep_their_stored_values(copy, run):
    changed = ["eval.every_steps", "cluster.slots", "cluster.min_trainers", "start.trainers", "train.steps"]
    but = [*copy.moved_paths(run.old.name), *changed, "train.learning_rate"]
    assert lost(toml(run.old / "job.toml"), toml(run.new / "job.toml"), but) == {}
    assert lost_of_policy(toml(run.old / "policy.toml"), toml(run.new / "policy.toml")) == {}
    assert (run.new / "job.1.toml").read_bytes() == (run.old / "job.toml").read_bytes()


def test_a_report_reads_a_folder_with_the_records_of_two_releases(copy, run):
    (shown,) = copy.answer(f"report {run.new.name} --out={run.new.name}.html")["runs"]
    assert (shown["status"], shown["steps"]) == ("finished", run.summary["steps"])


def test_the_kept_models_stay_unless_a_better_one_has_come(run):
    scores = {each["step"]: each["reward_mean"] for each in records(run.new / "evals.jsonl")}
    for model in run.old.glob("models/*"):
        weights = run.new / "models" / model.name / WEIGHTS[run.old.name]
        if weights.exists():
            assert weights.read_bytes() == (model / weights.name).read_bytes()
        else:
            assert (model / ".kept-while-best").exists()
            assert scores[run.summary["best_step"]] > scores[int(model.name.removeprefix("step-"))]


def test_the_summary_keeps_its_keys(copy, run):
    assert set(pinned("outputs", copy.release)["run"]) - surface.key_paths(run.summary) == set()
    assert set(run.pin["summary.json"]) - record_keys(run.new)["summary.json"] == set()


@pytest.mark.parametrize("file", [f"{name}.jsonl" for name in ("decisions", "evals", "samples", "steps")])
def test_the_new_records_keep_their_keys(run, file):
    added = records(run.new / file)[len(records(run.old / file)) :]
    assert certain(run.pin[file]) - surface.key_paths(added) == set()


def test_a_live_run_serves_every_metric_with_its_type_and_labels(copy, full_run):
    _, series = full_run
    assert set(pinned("metrics", copy.release)["live"]) - series == set()


def test_a_run_that_fails_exits_with_1_and_keeps_the_keys_of_its_json(failed_run):
    assert (failed_run.status, failed_run.json["status"]) == (1, "failed")
    assert ever_pinned("outputs")["run that fails"] - surface.key_paths(failed_run.json) == set()


def test_a_new_run_starts_with_the_values_of_the_stored_job_and_the_tuned_policy(oldest, failed_run):
    run = oldest.path / failed_run.json["run_folder"]
    but = ["model.name", "data.path", "eval.path", "reward.function", "cluster.slots"]
    assert lost(toml(oldest.frozen / "job.toml"), toml(run / "job.toml"), but) == {}
    assert lost_of_policy(toml(oldest.frozen / "tuned.toml"), toml(run / "policy.toml")) == {}


@pytest.fixture
def run_in_place(copy_of):
    """Runs a command on release d3a4807's files under the path that they name, as a user who upgrades would."""
    copy = copy_of("d3a4807")
    script = f'mount -t tmpfs none /srv && mkdir {MADE_IN} && mount --bind "$0" {MADE_IN} && cd {MADE_IN} && exec "$@"'
    through = ["unshare", "-rm", "sh", "-c", script, str(copy.path)]
    if not shutil.which("unshare") or subprocess.run([*through, "true"]).returncode:
        pytest.skip("this machine gives no private mount namespace")

    def run(*arguments):
        command = Command("run", *arguments, "--json", through=through).wait()
        assert command.status == 0, command.stderr
        return copy, command

    return run


@pytest.mark.slow
def test_a_run_with_a_mix_and_a_recipe_of_its_own_resumes_in_place(run_in_place):
    copy, command = run_in_place("mixed-job.toml", "--out=mixed-run", "--resume", *settings(train__steps=24))
    old, new = (records(folder / "mixed-run/steps.jsonl") for folder in (copy.frozen, copy.path))
    assert (new[: len(old)], len(new)) == (old, 24)
    assert new[-1]["ledger"]["passed_over"] >= old[-1]["ledger"]["passed_over"] > 0
    stored = json.loads((copy.frozen / "mixed-run/summary.json").read_text())
    assert command.json["eval_reward_first"] == stored["eval_reward_first"]


@pytest.mark.slow
def test_a_run_is_the_next_trial_of_its_jobs_stored_study(run_in_place):
    _, command = run_in_place("mixed-job.toml", "--study=study.db", "--out=third-trial")
    assert command.json["study"]["trial"] == 2
    assert command.json["study"]["score"] > 0
    assert re.search(r"with (what trial [01] taught|a policy near that of trial [01])", command.stderr)
