"""What each release stored still opens, and the commands that need no live run keep their JSON keys."""

import json
import re
import shutil
from pathlib import Path

import optuna
import pytest

from tests.release import surface
from tests.release.frozen import (
    COMMANDS,
    RELEASES,
    ROWS,
    ever_pinned,
    in_releases,
    lost,
    lost_of_policy,
    pinned,
    record_keys,
    toml,
)
from tests.trimtab.commands import records
from trimtab.config.job import Job
from trimtab.config.study_address import StudyAddress
from trimtab.control import load_policy
from trimtab.tuning.study import Study

RUNS = ["full-run", "lora-run", "simulated-run"]
"""Every release has these."""
EVERY_RUN = [(release, path.removesuffix("/summary.json")) for release, path in in_releases("*/summary.json")]
OWN_RUNS = [(release, run) for release, run in EVERY_RUN if not run.startswith(("loop-", "trl-"))]
"""The folder of a user's loop has too little to simulate."""
RUN_ONCE = ("plan", "compare")
"""These take seconds, and have the same input in every release."""
REMOVED_KEYS = {"hours.clairvoyant"}
"""The changelog gives the upgrade step for each."""


def summary_of(copy, run):
    return json.loads((copy.frozen / run / "summary.json").read_text())


def trials_in(database):
    return optuna.load_study(study_name="trimtab", storage=f"sqlite:///{database}").trials


def test_no_frozen_file_holds_a_path_of_the_machine_that_made_it(copy):
    files = [file for file in copy.frozen.rglob("*") if file.is_file()]
    assert {".metadata", "tuned.db", "adapter_config.json", "driver.log"} <= {file.name for file in files}
    private = re.compile(rb"/(tmp|work|root|home)\b|site-packages")
    assert [file for file in files if private.search(file.read_bytes())] == []


def cases(name, pairs):
    """Run a test on pairs of a release, whose `copy` it gets, and a value for `name`."""
    return pytest.mark.parametrize(("copy", name), pairs, indirect=["copy"])


def commands_of(release):
    repeated = () if release == RELEASES[0] else RUN_ONCE
    return [(release, name) for name in pinned("outputs", release) if name in COMMANDS and name not in repeated]


@cases("name", [case for release in RELEASES for case in commands_of(release)])
def test_a_command_keeps_the_keys_of_its_json(copy, name):
    pin = ever_pinned("outputs")[name] if name in RUN_ONCE else pinned("outputs", copy.release)[name]
    assert set(pin) - REMOVED_KEYS - surface.key_paths(copy.answer(COMMANDS[name])) == set()


@cases("file", [(release, file) for release in RELEASES for file in pinned("records", release)["simulated"]])
def test_a_simulated_run_keeps_the_keys_of_its_records(copy, file):
    copy.answer(COMMANDS["simulate"])
    pin = pinned("records", copy.release)["simulated"][file]
    assert set(pin) - record_keys(copy.path / "every-key-run")[file] == set()


def test_a_report_reads_each_run_to_its_end_and_changes_none(copy):
    runs = [run for release, run in EVERY_RUN if release == copy.release]
    report = copy.answer(f"report {' '.join(runs)} --out=report.html")
    for run, shown in zip(runs, report["runs"], strict=True):
        assert all(shown[key] == summary_of(copy, run)[key] for key in ("status", "simulated", "steps"))
        assert run in (copy.path / "report.html").read_text()
        for file in (copy.frozen / run).glob("*.*"):
            assert (copy.path / run / file.name).read_bytes() == file.read_bytes()


@cases("run", OWN_RUNS)
def test_a_run_calibrates_to_a_scenario_of_its_own_size_and_lengths(copy, run):
    copy.answer(f"calibrate {run} --out={run}.toml")
    scenario, limits = toml(copy.path / f"{run}.toml"), summary_of(copy, run)["limits"]
    assert (scenario["gpus"], scenario["group_size"]) == (limits["slots"], limits["group_size"])
    lengths = [step["response_tokens_mean"] for step in records(copy.frozen / run / "steps.jsonl")]
    capped = [min(phase["response_tokens"], scenario["max_tokens"]) for phase in scenario["phase"]]
    assert min(lengths) / 2 < min(capped) <= max(capped) < 2 * max(lengths)


@cases("run", OWN_RUNS)
def test_a_run_gives_a_plan_within_its_own_limits(copy, run):
    best, limits = copy.answer(f"plan {run}")["best"], summary_of(copy, run)["limits"]
    assert limits["min_trainers"] <= best["trainers"] <= limits["slots"]
    assert 1 <= best["concurrency"] <= limits["max_concurrency"]


def test_a_policy_is_tuned_on_the_runs(copy):
    result = copy.answer(f"tune {' '.join(RUNS)} --out=from-runs.toml --trials=1 --seeds=1 --jobs=1")
    (trial,) = trials_in(copy.path / "from-runs.db")
    assert (result["trials"], trial.value) == (1, pytest.approx(1)), "the default policy is its own reference"
    assert load_policy(str(copy.path / result["policy"])) == load_policy("default")


@cases("run", EVERY_RUN)
def test_a_run_gives_a_warm_start(copy, run):
    result = copy.answer(f"tune {run} --out=warm-{run}.toml --trials=0")
    learned = load_policy(str(copy.path / result["policy"])).learned
    assert learned.slots == summary_of(copy, run)["limits"]["slots"] if result["improved"] else learned is None


def test_the_study_continues_with_its_earlier_trials_intact(copy, tmp_path):
    before = trials_in(shutil.copy(copy.frozen / "tuned.db", tmp_path))
    result, after = copy.answer(COMMANDS["tune"]), trials_in(copy.path / "tuned.db")
    assert result["trials"] == len(after) == len(before) + 1
    for old, new in zip(before, after, strict=False):
        assert (new.state, new.value, new.params) == (old.state, old.value, old.params)
        assert lost(old.user_attrs, new.user_attrs) == {}
    assert after[-1].user_attrs["workload"] == before[0].user_attrs["workload"], "or the old trials aren't ranked"


@cases("file", in_releases("study.db"))
def test_a_study_of_runs_opens_with_the_policies_that_they_taught(copy, file, tmp_path):
    before = trials_in(shutil.copy(copy.frozen / file, tmp_path))
    study = Study(StudyAddress.of(str(copy.path / file)), "trimtab", None)
    trials = study.trials_of(before[0].user_attrs["workload"])
    assert [(each.value, each.params) for each in trials] == [(each.value, each.params) for each in before]
    for stored in (each.user_attrs[which] for each in before for which in ("policy", "began", "taught")):
        assert lost_of_policy(stored, study.stored_policy(stored).model_dump()) == {}


@cases("file", [*in_releases("tuned.toml"), *in_releases("warm.toml"), *in_releases("*/policy.toml")])
def test_a_policy_loads_with_its_stored_values(copy, file):
    loaded = load_policy(str(copy.frozen / file)).model_dump()
    assert lost_of_policy(toml(copy.frozen / file), loaded, but=["logic"]) == {}  # its path is made absolute


@cases("file", in_releases("warm.toml"))
def test_what_a_policy_learned_still_applies_to_its_job(copy, file):
    arguments = "run job.toml --dry-run --set=train.learning_rate=3e-4"
    assert load_policy(str(copy.path / file)).learned.costs
    warnings = copy.answer(f"{arguments} --policy={file}")["warnings"]
    assert [each for each in warnings if "leaves out" in each] == []


@cases("rows", [("0f06efd", 3), ("d3a4807", 6)])
def test_every_key_of_a_job_is_still_taken(copy, rows):
    checked = copy.answer(COMMANDS["run --dry-run"])
    assert (checked["rows"], checked["prompt_column"], checked["answer_column"]) == (rows, "left", "right")


@cases("file", in_releases("every-key/*job.toml"))
def test_every_key_of_a_job_keeps_its_value(copy, file):
    stored = toml(copy.frozen / file)
    assert lost(stored, Job.model_validate(stored).model_dump()) == {}


def test_the_job_reads_its_data_and_reward(copy):
    checked, first = copy.answer("run job.toml --dry-run"), records(copy.frozen / "train.jsonl")[0]
    assert (checked["rows"], checked["first_prompt"], checked["first_answer"]) == (ROWS, *first.values())


def test_every_key_of_a_scenario_and_a_profile_reaches_the_run(copy):
    copy.answer(COMMANDS["simulate"])
    stored = toml(copy.frozen / "every-key/scenario.toml") | {"profile": toml(copy.frozen / "every-key/profile.toml")}
    assert lost(stored, toml(copy.path / "every-key-run/job.toml")) == {}


@cases("run", [(release, path.removesuffix("/models")) for release, path in in_releases("*/models")])
def test_the_best_model_is_the_one_that_the_release_chose(copy, run):
    exported = copy.export(run, "best")
    best = summary_of(copy, run)["best_step"]
    (score,) = (each["reward_mean"] for each in records(copy.frozen / run / "evals.jsonl") if each["step"] == best)
    assert (exported["step"], exported["held_out_reward"]) == (best, score)


@cases("model", in_releases("full-run/models/*"))
def test_a_kept_model_is_exported_as_it_was_kept(copy, model):
    exported = Path(copy.export("full-run", int(model.rpartition("-")[2]))["model"])
    assert (exported / "model.safetensors").read_bytes() == (copy.frozen / model / "model.safetensors").read_bytes()


def simulated(copy, out, arguments):
    """The scenario that a short simulation resolved."""
    assert copy.answer(f"simulate {arguments} --set=target_progress=2 --out={out}")["status"] == "finished"
    return toml(copy.path / out / "job.toml")


def test_the_scenario_loads_with_its_latency_curve_and_its_changes_to_a_shipped_profile(copy):
    stored = toml(copy.frozen / "scenario.toml")
    stored["profile"] = {"move_s": stored["profile"]["move_s"], "decode": toml(copy.frozen / "curve.toml")["decode"]}
    assert lost(stored, simulated(copy, "from-scenario", "scenario.toml"), but=["target_progress"]) == {}


@pytest.mark.parametrize("file", ["calibrated.toml", "simulated-run/job.toml"])
def test_a_scenario_that_the_release_wrote_loads_with_its_stored_values(copy, file):
    loaded = simulated(copy, f"from-{file.replace('/', '-')}", file)
    assert lost(toml(copy.frozen / file), loaded, but=["target_progress"]) == {}


def test_the_measured_profile_loads_with_its_stored_values(copy):
    loaded = simulated(copy, "from-profile", "calibrated.toml --set=profile=profile.toml")
    assert lost(toml(copy.frozen / "profile.toml"), loaded["profile"]) == {}


def test_a_profile_is_still_worked_out_from_a_model_and_a_gpu(copy):
    profile = simulated(copy, "from-model", "every-key/derived-scenario.toml")["profile"]
    assert (profile["gpus_per_slot"], profile["memory"]["hidden"]) == (2, 16)
