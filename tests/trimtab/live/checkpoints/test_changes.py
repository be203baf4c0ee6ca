"""What a resume and a study notice in a job's files, and which scores they then stop comparing."""

import json
import shutil
from dataclasses import replace

import optuna
import pytest

from controller.policy import Policy
from controller.signals.average import Average
from controller.signals.gain import GainCurve
from controller.watchdog.score import Level, Score
from tests.trimtab.live.checkpoints.folders import progress_at
from trimtab.config.job import Job, load_job
from trimtab.config.shipped import write_example
from trimtab.errors import InputError
from trimtab.live.checkpoints.changes import Changes
from trimtab.live.checkpoints.fingerprints import code_fingerprints, read_fingerprints
from trimtab.live.checkpoints.progress import Rewards
from trimtab.live.launch import checked_job, dry_run
from trimtab.tuning.production import run_as_trial

KEYS = ["eval.path=held-out.jsonl"]


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_example("quickstart", folder := tmp_path_factory.mktemp("changes") / "job")
    rows = (folder / "train.jsonl").read_text().splitlines(True)
    (folder / "train.jsonl").write_text("".join(rows[:40]))
    (folder / "held-out.jsonl").write_text("".join(rows[-20:]))
    checked = checked_job(load_job(folder / "job.toml", KEYS), Policy())
    score = Score().add(Level(0.9, 1), 20)
    progress = progress_at(30, healthy_step=20, reward=score, held_out=score)
    signals = replace(progress.controller.signals, gain_curve=GainCurve(gain=Average().add(0.1, 20, 1)))
    progress = replace(progress, controller=replace(progress.controller, signals=signals))
    progress = replace(progress, rewards=Rewards(last=(0.9,)), evaluating=False)
    return folder, checked, Changes(checked).stamped(progress)


@pytest.fixture
def moved(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "moved")


@pytest.mark.parametrize(
    ("file", "old", "new", "what"),
    [
        ("rewards.py", "    return float(", "    # A comment.\n    return  float(", set()),
        ("rewards.py", "return float(", "return -1 + float(", {"reward"}),
        ("train.jsonl", '"answer": "', '"answer": "1', {"data"}),
        ("held-out.jsonl", '"answer": "', '"answer": "1', {"held-out set"}),
        ("model/tokenizer_config.json", '"eos_token"', '"chat_template": "{{ 1 }}", "eos_token"', {"chat template"}),
    ],
)
def test_an_edit_is_noticed_and_a_move_is_none(original, moved, file, old, new, what):
    replace_in(moved / file, old, new)
    now = read_fingerprints(load_job(moved / "job.toml", KEYS))
    assert {name for name, before in original[2].fingerprints.items() if now[name] != before} == what


def test_the_files_that_a_reward_or_an_environment_imports_count_and_no_others(tmp_path):
    files = {
        "pack/__init__.py": "",
        "pack/rewards.py": "from .utils import a",
        "pack/utils.py": "from pack.deep import b",
        "pack/deep/__init__.py": "",
        "pack/deep/b.py": "import json",
        "pack/unused.py": "",
        "game.py": "def make():\n    import rules",
        "rules.py": "",
    }
    (tmp_path / "pack/deep").mkdir(parents=True)
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    parts = {
        "reward": {"function": f"{tmp_path}/pack/rewards.py:a"},
        "environment": {"factory": f"{tmp_path}/game.py:m"},
    }
    job = Job.model_validate({"model": {"name": "m"}, "data": {"path": "d"}, **parts})
    for name, what in (("pack/deep/b.py", {"reward"}), ("rules.py", {"environment"}), ("pack/unused.py", set())):
        before = code_fingerprints(job)
        (tmp_path / name).write_text("edited = True")
        assert {name for name, now in code_fingerprints(job).items() if now != before[name]} == what


@pytest.mark.parametrize(
    ("sections", "training", "held_out"),
    [
        ({"train": {"learning_rate": 1.0}}, True, True),
        ({"eval": {"max_prompts": 5}}, True, False),
        ({"reward": {"function": "math"}}, False, False),
        ({"data": {"system_prompt": "Be brief."}}, False, False),
    ],
)
@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_only_the_scores_that_a_change_moves_are_forgotten(original, sections, training, held_out, has_fingerprints):
    _, checked, progress = original
    stored = progress if has_fingerprints else replace(progress, job={}, fingerprints={})
    change = Changes(checked.updated(**sections), progress.job).since(stored)
    start = change.applied_to(stored)
    assert (change.record(30, 0)["comparable"], start.evaluating) == (training and held_out, not held_out)
    kept = start.health.reward.best, start.rewards.last, start.health.healthy_step
    assert kept == ((0.9, (0.9,), 20) if training else (0, (), 30))
    assert start.controller.signals.gain_curve.gain.samples == training
    assert start.health.held_out.samples == held_out


def test_a_held_out_set_that_is_dropped_is_still_told_from_the_next(original):
    _, checked, progress = original
    without = Changes(replace(checked, held_out=None)).stamped(progress)
    assert Changes(checked).since(without).held_out_comparable
    assert not Changes(replace(checked, held_out=checked.train)).since(without).held_out_comparable


def test_a_tokenizer_with_two_ids_swapped_is_refused(original, moved):
    tokenizer = json.loads((file := moved / "model/tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["1"], vocab["2"] = vocab["2"], vocab["1"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="tokenizer's ids"):
        original[2].check_continues(checked_job(load_job(moved / "job.toml"), Policy()))


def test_a_study_keeps_apart_the_runs_of_an_edited_reward_and_of_other_environments(moved):
    url, job = f"sqlite:///{moved}/study.db", load_job(moved / "job.toml")

    def workload(job):
        run_as_trial(url, "s", job, None, lambda _: {"status": "failed", "run_folder": ""}, print)
        return optuna.load_study(study_name="s", storage=url).trials[-1].user_attrs["workload"]

    first = workload(job)
    others = [workload(load_job(moved / "job.toml", [f"environment.tools={name}.py:tools"])) for name in "ab"]
    replace_in(moved / "rewards.py", "return float", "return -float")
    assert len({first, *others, workload(job)}) == 4
    replace_in(moved / "rewards.py", "return -float", "return float")
    assert workload(job) == first


def test_a_dry_run_gives_the_rate_and_the_batch_after_the_policy_and_the_jobs_limit(moved):
    (policy := moved / "policy.toml").write_text("[start]\nrate_scale = 4.0\nbatch_groups = 12")
    for keys, rate in (([], 8e-5), (["train.max_learning_rate=3e-5"], 3e-5)):
        shown = dry_run(moved / "job.toml", str(policy), keys)
        assert (shown["learning_rate"], shown["batch_groups"]) == (pytest.approx(rate), 12)
