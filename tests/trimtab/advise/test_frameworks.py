"""Which of each framework's timers contain which, and exports from Weights & Biases."""

import csv
import io
import json

import pytest

from tests.trimtab.advise.logs import advise, areal_log, by_code, openrlhf_log, skyrl_log, slime_log, timed, trl_log
from trimtab.errors import InputError

PROFILE = "profiling/Time taken: GRPOTrainer."
VERL = {"timing_s/gen": 30.5, "timing_s/update_actor": 12, "timing_s/update_weights": 5}
ASYNC_TRL = {"perf/rollout_wait_s": 30, "perf/fwd_bwd_s": 11, "perf/optimizer_s": 1, "perf/step_s": 44}


def table(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}), quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def test_slimes_wait_includes_its_sync_and_checkpoints(saved):
    result = advise(saved(slime_log(train_wait=100, train=30, actor_train=25, update_weights=60, save_model=10)))
    assert timed(result) == {"sampling": 30, "training": 30, "weight_sync": 60, "checkpoint": 10}
    assert (result["bottleneck"], result["step_s"]) == ("weight_sync", 130)


def test_slimes_rollout_time_shows_whether_the_roles_overlap(saved):
    turns = advise(saved(slime_log({"perf/rollout_time": 60}, train_wait=63, train=30, update_weights=3)))
    assert (turns["mode"], by_code(turns)["overlap"]["speedup"]) == (None, pytest.approx(93 / 63))
    ahead = advise(saved(slime_log({"perf/rollout_time": 30}, train_wait=0, train=90)), trainers=4, samplers=4)
    assert (ahead["mode"], by_code(ahead)["move_gpus"]["speedup"]) == ("asynchronous", pytest.approx(1.5))


def test_slimes_time_outside_generation_is_the_environment(saved):
    rollout = {"perf/rollout_time": 60, "perf/longest_sample_non_generation_time": 45}
    result = advise(saved(slime_log(rollout, train_wait=64, train=30, sleep=2, wake_up=2)))
    assert (result["mode"], timed(result)) == ("synchronous", {"sampling": 15, "training": 30, "environment": 45})


def test_areals_timers_add_up_without_evaluation(saved):
    timers = {"rollout": 5, "recompute_logp": 4, "train_step": 16, "save": 20, "checkpoint_for_recover": 10}
    result = advise(saved(areal_log(**timers, clear_batches=1, eval=500)))
    assert timed(result) == {"sampling": 5, "training": 20, "checkpoint": 30}
    assert (result["bottleneck"], result["step_s"]) == ("checkpoint", 56)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_asynchronous_trl_row_may_average_steps_without_a_sync(saved, indent):
    row = ASYNC_TRL | {"perf/weight_sync_s": 8, "sample/dropped_stale_count": 40, "sample/staleness_mean": 2}
    state = {"global_step": 24, "log_history": [row | {"step": step} for step in range(4, 25, 4)]}
    result = advise(saved(json.dumps(state, indent=indent)))
    assert (timed(result), result["warnings"]) == ({"sampling": 30, "training": 12, "weight_sync": 2}, [])
    assert "10 samples a step" in by_code(result)["keep_samples"]["why"]


@pytest.mark.parametrize(("score_s", "bottleneck"), [(5.4, "reward"), (1, "sampling")])
def test_trls_wait_is_for_the_reward_only_if_scoring_never_rests(saved, score_s, bottleneck):
    row = ASYNC_TRL | {"rollout/score_s": score_s, "batch/groups_per_step": 8}
    assert advise(saved(trl_log(row)))["bottleneck"] == bottleneck


def test_a_trl_log_without_step_times_is_named(saved):
    with pytest.raises(InputError, match="TRL's GRPOTrainer, but no step_time"):
        advise(saved(trl_log({"completions/mean_length": 200})))


@pytest.mark.parametrize("logging_steps", [1, 10])
def test_trls_profiling_rows_divide_its_step_time(saved, logging_steps):
    calls = {"sync_weights": 1, "vLLM.generate": 5, "my_reward": 9, "_calculate_rewards": 9, "_prepare_inputs": 16}
    rows = []
    for step in range(logging_steps, 7 * logging_steps, logging_steps):
        rows += [{PROFILE + name: seconds} for name, seconds in calls.items()] * logging_steps
        rows += [{"train/global_step": step, "train/step_time": 20}, {PROFILE + "vLLM.generate": 99}, {"eval/loss": 1}]
    result = advise(saved(table([row | {"_step": index} for index, row in enumerate(rows)]), "run.csv"))
    assert timed(result) == {"sampling": 5, "training": 4, "weight_sync": 1, "reward": 9}
    assert (result["bottleneck"], result["steps"], result["step_s"], result["warnings"]) == ("reward", 6, 20, [])


@pytest.mark.parametrize(
    ("framework", "row"),
    [
        ("verl", VERL),
        ("prime-rl", {"time/wait_for_batch": 30.5, "time/forward_backward": 12, "time/broadcast_weights": 5}),
        ("slime", {"perf/train_wait_time": 35.5, "perf/train_time": 12, "perf/update_weights_time": 5}),
        ("areal", {"timeperf/rollout": 30.5, "timeperf/train_step": 12, "timeperf/update_weights": 5}),
        ("trl", {"train/perf/rollout_wait_s": 30.5, "train/perf/fwd_bwd_s": 12, "train/perf/weight_sync_s": 5}),
        ("trl", {PROFILE + "vLLM.generate": 30.5, PROFILE + "sync_weights": 5, "train/step_time": 47.5}),
    ],
)
def test_an_export_may_hold_any_frameworks_keys(saved, framework, row):
    ends = {"": 1, "__MIN": 0, "__MAX": 9}
    chart = {f"grpo - 8B - {key}{end}": value * factor for key, value in row.items() for end, factor in ends.items()}
    files = {
        "chart.csv": table([{"Step": step} | chart for step in range(6)]),
        "history.csv": table([{"": step, "_step": step} | row for step in range(6)]),
        "wandb-history.jsonl": "".join(json.dumps({"_step": step} | row) + "\n" for step in range(6)),
    }
    for name, text in files.items():
        result = advise(saved(text, name))
        assert (result["framework"], result["steps"], result["warnings"]) == (framework, 6, []), name
        assert timed(result) == {"sampling": 30.5, "training": 12, "weight_sync": 5}


def test_an_export_may_have_decimal_commas_and_blank_cells(saved):
    result = advise(saved("Step;timing_s/gen;timing_s/update_actor\n1;30,5;12,125\n2;;12\n3;30,5;12,125\n", "run.csv"))
    assert timed(result) == {"sampling": 30.5, "training": 12.125}
    assert "left out: step 2" in result["warnings"][0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"Step": 1, "a - timing_s/gen": 3, "b - timing_s/gen": 4}, "2 runs, such as 'a', 'b'"),
        ({"Name": "a", "State": "finished", "_step": 90} | VERL, "table of runs"),
        (VERL, "no step number"),
        ({"Step": 1} | VERL | {"timing_s/gen": "1,200"}, "row 1 has '1,200' in 'timing_s/gen'"),
        ({"Step": 1, "timing_s/gen": 3, "timing_s/step": 9}, "verl's timers.*timing_s/update_actor"),
        ({"Step": 1, "loss": 3}, "known formats"),
    ],
)
def test_an_export_that_cannot_give_a_verdict_says_why(saved, row, message):
    with pytest.raises(InputError, match=message):
        advise(saved(table([row, row]), "run.csv"))


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        ({}, "sampling"),
        ({"episode_limit_s": 6}, "environment"),
        ({"groups": 10, "scoring_s": 1, "reward_workers": 1}, "reward"),
    ],
)
def test_the_wait_in_one_of_our_own_runs_goes_to_its_cause(saved, figures, verdict):
    record = {"wanted_trainers": 1, "interval_s": 10, "train_s": 3, "publish_s": 1} | figures
    result = advise(saved((json.dumps(record) + "\n") * 3 + json.dumps(record)[:40], "steps.jsonl").parent)
    assert (result["bottleneck"], timed(result)) == (verdict, {verdict: 6, "training": 3, "weight_sync": 1})
    assert (len(result["seconds"]), len(result["warnings"])) == (6, 1)


def test_openrlhf_overlaps_if_a_step_is_shorter_than_its_timers(saved):
    log = openrlhf_log(generation=90.0, make_experience=10.0, ppo_train=50.0, broadcast=2.0, step_total=92.0)
    result = advise(saved(log))
    assert (result["framework"], result["mode"], result["bottleneck"]) == ("openrlhf", "asynchronous", "sampling")
    assert (result["seconds"]["sampling"], result["learning"]["last_reward"]) == (30, -0.5)


def test_skyrl_is_asynchronous_if_it_waits_for_its_buffer(saved):
    result = advise(saved(skyrl_log(wait_for_generation_buffer=1.0, train_critic_and_policy=60.0, step=61.0)))
    assert (result["framework"], result["mode"], result["bottleneck"]) == ("skyrl", "asynchronous", "balanced")


def test_nemo_rl_is_named(saved):
    with pytest.raises(InputError, match="log of NeMo-RL"):
        advise(saved("Timing:\n  • Total step time: 61.20s\n  • policy_training: 30.10s (49.2%)\n"))
