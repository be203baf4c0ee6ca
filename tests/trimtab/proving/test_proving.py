import json
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.proving_layout import timing_scenario
from benchmarks.proving_runs import OutOfTime, Setting, Task
from controller.knobs import Knobs
from controller.policy import Policy
from sampler.rollout import Rollout
from tests.trimtab.report.folders import reported
from trimtab.cli import results
from trimtab.config.policy_file import load_policy
from trimtab.errors import InputError, RunError
from trimtab.proving.curve import Point
from trimtab.proving.model import Model
from trimtab.proving.run import prove_fixed
from trimtab.report.run import load_run
from trimtab.scheduling import control_loop
from trimtab.simulation import commands
from trimtab.simulation.baselines import Fixed
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import load_scenario
from trimtab.simulation.simulate import simulate

EXAMPLES = Path(__file__).parents[3] / "examples"
KNOBS = Knobs(trainers=4, batch_groups=4, max_staleness=4, concurrency=16)
SCENARIO = """
gpus = 8
profile = "h100-qwen3-8b"
[learner]
job = "job.toml"
token_scale = 100
prompt_token_scale = 10
max_hours = 0.02
evaluations = 1
[start]
batch_groups = 4
"""
JOB = """
[model]
name = "{example}/model"
dtype = "float32"
[data]
path = "{example}/train.jsonl"
[eval]
path = "{example}/train.jsonl"
max_prompts = {prompts}
[train]
learning_rate = 3e-4
[rollout]
group_size = 4
"""
SUMS = 'max_tokens = 64\n[reward]\nfunction = "{example}/rewards.py:score"\n'
BOXES = """max_tokens = 96
[environment]
factory = "{example}/boxes.py:Boxes"
max_turns = 3
[reward]
function = "{example}/boxes.py:found"
"""


def write_task(folder, example="quickstart", rest=SUMS, prompts=32):
    (folder / "job.toml").write_text((JOB + rest).format(example=EXAMPLES / example, prompts=prompts))
    (folder / "scenario.toml").write_text(SCENARIO)
    return folder / "scenario.toml"


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("sums"))


def recorded(path, *overrides, policy=None, seed=100):
    records = Records()
    return simulate(load_scenario(path, overrides), policy or Policy(), seed, [records]), records.steps


def is_balanced(ledger):
    return ledger["issued"] == sum(ledger[fate] for fate in ("trained", "dropped", "failed", "outstanding"))


def test_a_job_learns_and_its_run_folder_is_like_any_other(sums, tmp_path):
    (text := tmp_path / "text.txt").write_text("1+2+3+4=0" * 20)
    overrides = ["learner.max_hours=0.1", "learner.evaluations=5", "learner.target_reward=0.6", f"learner.text={text}"]
    summary = commands.simulate(sums, [*overrides, "start.batch_groups=8"], "static", 100, tmp_path / "run")
    first, *_, before, last = summary["held_out"]
    assert first["reward"] < 0.35 and before["reward"] < 0.6 <= last["reward"]
    assert summary["reached_target"] and before["hours"] < summary["hours"] <= last["hours"]
    assert summary["perplexity"]["start"] != summary["perplexity"]["end"]
    steps = [json.loads(line) for line in (tmp_path / "run/steps.jsonl").read_text().splitlines()]
    assert all(is_balanced(step["ledger"]) and step["staleness_max"] <= step["max_staleness"] for step in steps)
    assert last["whole_gain"] == steps[-1]["reward_gain_sum"] > 0
    assert last["steps_with_gain"] == sum(step["reward_gain"] is not None for step in steps)
    assert [each.reward_mean for each in load_run(tmp_path / "run", "run").evaluations] == [
        p["reward"] for p in summary["held_out"]
    ]
    assert f"held out     {first['reward']:.3f} -> {last['reward']:.3f}" in results.summary(summary)
    rise = reported(tmp_path, tmp_path / "run")[2].trace("Measured gain", "held out")["y"]
    assert rise == pytest.approx([point["reward"] - first["reward"] for point in summary["held_out"]], abs=1e-4)
    assert load_scenario(tmp_path / "run/job.toml") == load_scenario(sums, [*overrides, "start.batch_groups=8"])


def test_a_run_repeats_by_seed_however_often_it_is_evaluated(sums):
    def course(*overrides, seed=100):
        summary, steps = recorded(sums, "learner.token_scale=40", *overrides, seed=seed)
        return summary["held_out_reward"], [(step.time_s, step.reward_mean, step.grad_norm) for step in steps]

    first = course()
    assert len(first[1]) > 3
    assert course("learner.evaluations=3") == first
    assert course(seed=101)[1] != first[1]


def test_weights_change_inside_responses_and_time_follows_the_real_tokens(sums, monkeypatch):
    batches = []
    step = Model.step
    monkeypatch.setattr(Model, "step", lambda model, batch: batches.append(batch) or step(model, batch))
    scenario = load_scenario(sums, ["learner.max_hours=0.06", "learner.learning_rate=1e-9"])
    real = prove_fixed(scenario, KNOBS, 100)
    samples = [(batch.version, sample) for batch in batches for group in batch.groups for sample in group]
    assert any(sample.versions[0] < sample.versions[-1] for _, sample in samples)
    assert all(0 <= version - sample.versions[-1] <= version - sample.versions[0] <= 4 for version, sample in samples)
    last = Point(**real["held_out"][-1])
    assert last.workload["response_tokens"] == pytest.approx(
        100 * sum(len(s.versions) for _, s in samples) / len(samples)
    )
    drawn = Fixed(timing_scenario(scenario, [last], real["steps"]), 100, KNOBS).run()
    assert drawn["wall_s"] == pytest.approx(real["wall_s"], rel=0.2)


def test_reuse_moves_the_model_further_and_costs_the_trainer_its_time_again(sums):
    def steps(reuse):
        return recorded(sums, f"learner.set=['train.reuse={reuse}']", policy=load_policy("static"))[1][:2]

    (once, after_once), (thrice, after_thrice) = steps(1), steps(3)
    assert (thrice.computed_tokens, thrice.grad_norm) == (once.computed_tokens, pytest.approx(once.grad_norm))
    assert thrice.train_s == pytest.approx(3 * once.train_s)
    assert after_thrice.kl > 2 * after_once.kl


def test_a_rollout_that_rests_goes_on_exactly_where_it_was(sums, monkeypatch):
    rests = []
    take_back = Rollout.take_back
    monkeypatch.setattr(Rollout, "take_back", lambda rollout: rests.append(1) or take_back(rollout))
    overrides = "learner.learning_rate=1e-12", "learner.token_scale=400", "learner.max_hours=0.08"
    _, steps = recorded(sums, *overrides, policy=load_policy("static"))
    assert len(rests) > 10 and max(step.logprob_gap for step in steps if step.updated) < 1e-5


def test_a_rollback_brings_back_the_weights_and_the_run_goes_on(sums, monkeypatch):
    decide = control_loop.decide

    def collapsing(policy, observation, *rest):
        decision, state = decide(policy, observation, *rest)
        if observation.step != 4:
            return decision, state
        return replace(decision, roll_back_to=0), replace(state, rollbacks=1)

    monkeypatch.setattr(control_loop, "decide", collapsing)
    policy = load_policy("static").changed({"collapse.max_rollbacks": 1})
    summary, steps = recorded(sums, "learner.max_hours=0.09", "learner.evaluations=3", policy=policy)
    start, recovering, *_ = summary["held_out"]
    assert (recovering["steps"], recovering["gain"], recovering["gain_error"]) == (4, 0, 0)
    assert (recovering["reward"], recovering["rise_error"]) == (start["reward"], 0)
    assert summary["rollbacks"] == 1 and is_balanced(summary["groups"])
    assert steps[4].staleness_max == 0 and steps[4].logprob_gap < 1e-4


def test_episodes_wait_in_simulated_time_and_repeat_although_they_draw_from_random(tmp_path):
    path = write_task(tmp_path, "tool-use", BOXES, prompts=4)
    overrides = "environment.wait_s=3", "environment.wait_sigma=0", "learner.token_scale=30", "learner.max_hours=0.01"
    summary, steps = recorded(path, *overrides)
    assert all(step.turns_mean > 1 and set(step.call_waits_s) == {3} for step in steps)
    assert steps[0].logprob_gap < 1e-4 and is_balanced(summary["groups"])
    assert recorded(path, *overrides)[0] == summary


def test_a_failing_reward_costs_only_its_own_groups_until_too_many_fail(tmp_path):
    (tmp_path / "rewards.py").write_text(
        "import random\n"
        "def score(completions, trainer_state, **_):\n"
        "    if trainer_state.global_step and random.random() < (0.1 if trainer_state.global_step < 7 else 1):\n"
        "        raise ValueError('no luck')\n"
        "    return [random.random() for _ in completions]\n"
    )
    rest = 'max_tokens = 8\n[reward]\nfunction = "rewards.py:score"\n'
    path = write_task(tmp_path, rest=rest, prompts=4)
    records = Records()
    scenario = load_scenario(path, ["learner.max_hours=1", 'learner.set=["model.lora_rank=2"]'])
    with pytest.raises(RunError, match=r"max_failed_share.*no luck"):
        simulate(scenario, load_policy("static"), 100, [records])
    assert len(records.steps) >= 7 and all(is_balanced(step.ledger) and step.updated for step in records.steps)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learner.job=absent.toml", "absent.toml"),
        ("learner.token_scal=3", "did you mean token_scale"),
        ("learner.token_scale=100000", "KV cache holds"),
        ("learner.prompt_token_scale=100000", "lower learner.prompt_token_scale"),
        ("learner={max_hours=1}", "needs job"),
        ("learner.text=absent.txt", "absent.txt"),
        ('learner.set=["rollout.group_size=1"]', "rollout.group_size is 1"),
        ("group_size=16", "the job makes it 4"),
        ("environment.wait_s=1", "has no environment"),
        ("phase=[]", "lengths of a job come from its model"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(sums, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        commands.simulate(sums, [override], "default", 100, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, "interrupted"), (RunError("no luck"), "failed")])
def test_a_run_that_ends_early_keeps_its_held_out_scores(sums, tmp_path, monkeypatch, error, status):
    step = Model.step

    def ending(model, batch):
        if batch.version:
            raise error
        return step(model, batch)

    monkeypatch.setattr(Model, "step", ending)
    with pytest.raises(RunError) if status == "failed" else nullcontext():
        commands.simulate(sums, ["learner.max_hours=1"], "static", 100, tmp_path / "run")
    run = load_run(tmp_path / "run", "run")
    assert (run.status, run.last_step, len(run.evaluations)) == (status, 1, 1)
    (tmp_path / "run/summary.json").unlink()
    assert load_run(tmp_path / "run", "run").simulated


def test_a_target_that_is_met_at_the_start_is_refused(sums):
    with pytest.raises(InputError, match="held-out reward starts at"):
        recorded(sums, "learner.target_reward=0.01")


def test_plan_and_compare_say_how_to_get_a_jobs_lengths(sums):
    for command in (lambda: commands.plan(sums, []), lambda: commands.compare(sums, [], "default", 100)):
        with pytest.raises(InputError, match="trimtab calibrate"):
            command()


def test_a_stored_run_is_made_once_and_a_change_to_the_task_voids_it(sums, tmp_path):
    setting = Setting(KNOBS, 1e-4)
    run = Task(sums.parent, tmp_path).fixed_run(setting, 100)
    assert run.items() <= Task(sums.parent, tmp_path, last_start=0).fixed_run(setting, 100).items()
    moved = tmp_path / sums.parent.name
    moved.mkdir()
    write_task(moved)
    assert Task(moved, tmp_path).records(seed=100)
    write_task(moved, prompts=31)
    with pytest.raises(OutOfTime):
        Task(moved, tmp_path, last_start=0).fixed_run(setting, 100)


@pytest.mark.parametrize(
    ("rewards", "horizons"),
    [([0, 0.4, 1.2], 0.75), ([0, 0.2, 0.4], 2), ([0, 0.6, 0.7], 1.5), ([0, 0.79, 0.79], 4), ([0, 0.7, 0.1], 4)],
)
def test_a_run_that_misses_the_target_never_looks_fast(sums, rewards, horizons):
    blank = dict.fromkeys(Point.__annotations__, 0)
    curve = [blank | {"hours": 0.01 * index, "reward": reward} for index, reward in enumerate(rewards)]
    assert Task(sums.parent).hours_to(0.8, {"held_out": curve}) == pytest.approx(0.02 * horizons)


def test_other_scenarios_import_no_torch():
    code = "import sys, trimtab.simulation.commands; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rollouts_that_rest_dont_keep_others_out_of_a_full_real_cache(tmp_path):
    path = write_task(tmp_path, rest=SUMS.replace("64\n", "3\ncpu_kv_cache_gb = 0.003\n"), prompts=2)
    scenario = load_scenario(path, ["learner.token_scale=1000", "learner.max_hours=0.03"])
    assert prove_fixed(scenario, KNOBS._replace(batch_groups=8), 0)["steps"] > 0
