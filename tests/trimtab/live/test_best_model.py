"""Which model is the best, and what becomes of a final model that is ruined."""

import json

import pytest

from tests.trimtab.commands import settings, trimtab
from trimtab.errors import InputError
from trimtab.live.checkpoints.fork import checkpoint_to_fork
from trimtab.live.checkpoints.kept_models import KeptModels
from trimtab.live.checkpoints.own_files import step_of_model
from trimtab.records.reading import read_summary

FALLS_AT_THE_END = """
def score(completions, trainer_state, answer, **_):
    level = {LEVELS}[trainer_state.global_step]
    return [level + len(each) / 1000 + int(right) / 1000 for each, right in zip(completions, answer)]
"""


def kept_with(folder, rewards, error):
    """The rewards are those of steps 0, 1, 2 and so on, and every trained step is kept."""
    kept = KeptModels(folder)
    scores = [{"step": step, "last_step": step, "reward_mean": each} for step, each in enumerate(rewards)]
    (folder / "evals.jsonl").write_text("".join(json.dumps(each | {"reward_error": error}) + "\n" for each in scores))
    for step in range(1, len(rewards)):
        kept.path(step).mkdir(parents=True)
    return kept


@pytest.mark.parametrize(
    ("rewards", "error", "among", "best"),
    [
        ([0.1, 0.72, 0.70], 0.03, [1, 2], 2),
        ([0.1, 0.72, 0.60], 0.03, [1, 2], 1),
        ([0.1, 0.72, 0.70, 0.68], 0.03, [2, 3], 2),
        ([0.1, 0.9, 0.70, 0.60], 0.03, [2, 3], 2),
        ([0.1, 1.0, 1.0], 0.0, [1, 2], 1),
    ],
    ids=["luck", "a clear lead", "a slow fall", "the highest wasn't kept", "solved"],
)
def test_an_earlier_model_is_the_best_only_by_more_than_its_error(tmp_path, rewards, error, among, best):
    assert kept_with(tmp_path, rewards, error).best(among) == best


@pytest.mark.parametrize(
    ("rewards", "error", "good_step"),
    [
        ([0.15, 0.735, 0.24], 0.03, 1),
        ([0.6, 0.2, 0.1], 0.03, 0),
        ([0.15, 0.735, 0.5], 0.03, None),
        ([0.9, 0.95, 0.9], 0.001, None),
        ([0.15, 0.735, 0.24], 0.15, None),
        ([0.02, 0.01, 0.0], 0.01, None),
        ([1.0, 1.0, 0.0], None, None),
    ],
    ids=[
        "ruined",
        "never better than the start",
        "only worse",
        "a sure dip",
        "too few prompts",
        "too hard",
        "one prompt",
    ],
)
def test_a_model_is_ruined_if_it_has_surely_lost_half_of_its_reward(tmp_path, rewards, error, good_step):
    ruin = kept_with(tmp_path, rewards, error).ruin(2, lowest_reward=min(rewards))
    assert (ruin and ruin.good_step) == good_step


def test_a_best_model_that_is_far_below_the_start_is_no_replacement(tmp_path):
    assert kept_with(tmp_path, [0.9, 0.1, 0.1], 0.01).ruin(2).kept_step is None


@pytest.fixture
def run(job, tmp_path):
    held_out = tmp_path / "held-out.jsonl"
    held_out.write_text("".join(job.with_name("train.jsonl").read_text().splitlines(True)[-8:]))
    keys = settings(cluster__slots=1, start__batch_groups=2, train__steps=4, eval__every_steps=2)

    def run(levels, *more):
        job.with_name("rewards.py").write_text(FALLS_AT_THE_END.format(LEVELS=levels))
        options = [f"--out={tmp_path / 'out'}", "--json", "--policy=static", f"--set=eval.path={held_out}"]
        return trimtab("run", job, *options, *keys, *more), read_summary(tmp_path / "out")

    return run


def test_a_ruin_that_only_the_last_score_shows_is_a_collapse(run, tmp_path):
    levels, out = [0.1, 0.5, 0.9, 0.9, 0.1], tmp_path / "out"
    command, summary = run(levels)
    assert (command.status, "held-out reward fell" in summary["error"]) == (1, True), command.stderr
    assert (summary["collapsed"], summary["model_step"], step_of_model(out / "model.collapsed-1")) == (True, 2, 4)
    assert (out / "model/model.safetensors").samefile(KeptModels(out).path(2) / "model.safetensors")
    assert trimtab("export", out, f"--out={tmp_path / 'exported'}", "--json").json["step"] == 2
    with pytest.raises(InputError, match="had collapsed by step 4"):
        checkpoint_to_fork(out, 4)

    command, summary = run(levels, "--resume", "--false-alarm")
    assert (command.status, summary["collapsed"], summary["model_step"]) == (0, False, 4), command.stderr


def test_a_run_that_never_beat_its_start_gives_that_back_and_names_no_best(run):
    command, summary = run([0.9, 0.1, 0.1, 0.1, 0.1])
    assert (command.status, summary["model_step"], summary["best_step"]) == (1, 0, None), command.stderr


def test_the_last_good_step_is_the_latest_that_scored_about_as_well_as_any(tmp_path):
    assert kept_with(tmp_path, [0.2, 0.91, 0.895, 0.08], 0.02).ruin(3).good_step == 2
