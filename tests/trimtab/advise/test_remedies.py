"""The bottleneck rule, and the advice and figures that follow from a run's timings."""

import json
import pprint

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.trimtab.advise.logs import advise, by_code, prime_log, slime_log, timed, verl_fields, verl_line, verl_log
from trimtab.advise import words
from trimtab.advise.advice import Hints
from trimtab.advise.diagnosis import diagnose
from trimtab.advise.importers.verl.settings import SEPARATE_ASYNC
from trimtab.advise.timings import Run, Step


@pytest.mark.parametrize(
    ("wait", "train", "sync", "bottleneck"),
    [
        (4, 92, 4, "balanced"),
        (15, 81, 4, "sampling"),
        (1, 79, 20, "weight_sync"),
        (40, 30, 30, "sampling"),
        (39, 20, 41, "weight_sync"),
    ],
)
def test_the_bottleneck_rule(saved, wait, train, sync, bottleneck):
    result = advise(saved(prime_log(wait, train, sync)))
    assert (result["bottleneck"], result["step_s"]) == (bottleneck, 100)


def test_a_starved_trainer_gives_gpus_to_the_samplers(saved):
    """Sampling a batch takes 4 x 90 GPU-seconds and training it 4 x 30, so 6 and 2 GPUs take 60 s each."""
    advice = advise(saved(prime_log(60, 30, 2)), trainers=4, samplers=4)["advice"][0]
    assert advice["settings"][:2] == ("deployment.num_train_gpus: 2", "deployment.num_infer_gpus: 6")
    assert advice["speedup"] == pytest.approx(92 / 62)


def test_without_the_split_there_is_a_direction_and_a_limit_but_no_prediction(saved):
    result = advise(saved(prime_log(60, 30, 2)))
    advice = by_code(result)["move_gpus"]
    assert "from training to sampling" in advice["change"]
    assert (advice["speedup"], advice["speedup_limit"]) == (None, pytest.approx(92 / 32))
    assert any("--trainers" in gap for gap in result["unknown"])


def test_idle_samplers_give_gpus_to_the_trainer_and_busy_ones_keep_them(saved):
    idle, busy = (advise(saved(prime_log(0, 90, 0, blocked)), trainers=4, samplers=4) for blocked in (2 / 3, 0))
    assert by_code(idle)["move_gpus"]["settings"][0] == "deployment.num_train_gpus: 6"
    assert by_code(idle)["move_gpus"]["speedup"] == pytest.approx(1.5)
    assert "move_gpus" not in by_code(busy)


def test_dropped_samples_matter_only_to_a_trainer_that_waits(saved):
    assert "keep_samples" in by_code(advise(saved(prime_log(60, 30, 2, dropped=40))))
    assert "keep_samples" not in by_code(advise(saved(prime_log(0, 30, 2, dropped=40))))


def test_roles_that_take_turns_are_told_to_overlap(saved):
    advice = advise(saved(prime_log(60, 30, 10, lag=0)), trainers=4, samplers=4)["advice"][0]
    assert (advice["code"], advice["speedup"]) == ("overlap", pytest.approx(100 / 70))
    both_idle = verl_log({"fully_async/rollouter/idle_ratio": 0.4}) + verl_log(verl_fields(gen=55, update_actor=45))
    advice = advise(saved(both_idle))["advice"][0]
    assert advice["settings"][0] == "raise async_training.staleness_threshold"
    assert advice["speedup"] == pytest.approx(100 / 60)


def test_going_asynchronous_gains_only_the_idle_seats(saved):
    """Half-full engines for 60 s are 30 s of work, as is training: 4 GPUs each, and 60 s a step."""
    fields = verl_fields(gen=60, update_actor=30)
    advice = by_code(advise(saved(verl_log(fields)), trainers=8))["go_asynchronous"]
    assert (advice["speedup"], "train on 4 of" in advice["change"]) == (pytest.approx(1.5), True)
    full = verl_log(fields | {"response_length/mean": 1000})
    assert "only with more GPUs" in by_code(advise(saved(full), trainers=8))["go_asynchronous"]["change"]
    del fields["response_length/mean"]
    assert by_code(advise(saved(verl_log(fields))))["go_asynchronous"]["speedup"] is None


def test_a_bottleneck_that_has_moved_is_pointed_out(saved):
    path = saved("".join(verl_line(n, verl_fields(gen=10 if n < 15 else 60, update_actor=30)) for n in range(20)))
    whole, lately = advise(path), advise(path, last_steps=5)
    assert (whole["bottleneck"], lately["bottleneck"], lately["steps"]) == ("training", "sampling", 5)
    assert "--last 5" in whole["findings"][-1]


def test_rare_checkpoints_count_for_their_share_of_the_wall_time(saved):
    usual = verl_fields(gen=10, update_actor=20, step=30)
    saving = verl_fields(gen=10, update_actor=20, save_checkpoint=400, step=430)
    result = advise(saved("".join(verl_line(n, usual if n % 5 else saving) for n in range(1, 11))))
    assert (result["bottleneck"], result["seconds"]["checkpoint"], result["step_s"]) == ("checkpoint", 80, 110)
    advice = result["advice"][0]
    assert (advice["code"], advice["speedup_limit"]) == ("faster_checkpoint", pytest.approx(110 / 30))
    assert "2 of the 10 steps" in result["findings"][1]


def test_a_first_step_that_includes_start_up_is_left_out(saved):
    result = advise(saved("".join(verl_line(n, verl_fields(gen=10 if n else 900, update_actor=30)) for n in range(8))))
    assert (result["steps"], result["step_s"], result["bottleneck"]) == (7, 40, "training")
    assert "first step took 930 s" in result["findings"][-1]


def test_each_split_gets_a_step_time_and_the_longest_response_takes_as_long_on_more_samplers(saved):
    rollout = {"perf/rollout_time": 200.0, "rollout/response_len/max": 10_000}
    result = advise(saved(slime_log(rollout, train_wait=101, train=100, update_weights=1)), trainers=2, samplers=2)
    predicted = {(split["trainers"], split["samplers"]): split["step_s"] for split in result["splits"]}
    longest_s = 76.4
    assert predicted == pytest.approx(
        {
            (1, 3): 201,
            (2, 2): 201,
            (3, 1): 1 + longest_s + 2 * (200 - longest_s),
            (2, 3): 1 + longest_s + 2 / 3 * (200 - longest_s),
            (3, 2): 201,
        }
    )
    assert "2         2     201.0  yours" in words.report(result)


@pytest.mark.parametrize(
    "head",
    [
        "+ python3 train_async.py --actor-num-nodes 2 --actor-num-gpus-per-node 2 --rollout-num-gpus 4 "
        "--max-tokens-per-gpu 9216 --balance-data\n",
        "  actor_num_nodes ..... 2\n  actor_num_gpus_per_node .... 2\n  rollout_num_gpus ..... 4\n"
        "  max_tokens_per_gpu ..... 9216\n  balance_data ..... True\n  use_dynamic_batch_size ..... False\n",
    ],
)
def test_slimes_gpus_and_settings_come_from_its_log(saved, head):
    result = advise(saved(head + slime_log({"perf/rollout_time": 40.0}, train_wait=1, train=100, update_weights=1)))
    assert (result["trainers"], result["samplers"], result["bottleneck"]) == (4, 4, "training")
    advice = by_code(result)["faster_training"]
    assert advice["settings"] == ("--use-dynamic-batch-size", "raise --max-tokens-per-gpu (now 9216)")
    assert advice["speedup_limit"] == pytest.approx(101 / 41)


def test_verls_mode_and_settings_come_from_its_log(saved):
    config = {
        "actor_rollout_ref": {"actor": {"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 3000}},
        "trainer": {"n_gpus_per_node": 8, "nnodes": 1, "v1": {"trainer_mode": "colocate_async"}},
    }
    stale = {"training/off_policy/trajectory_staleness_worst/mean": 1.0}
    result = advise(saved(f"{pprint.pformat(config)}\n" + verl_log(verl_fields(stale, gen=20, update_actor=80))))
    assert (result["mode"], result["trainers"]) == ("colocated", 8)
    assert [setting.rpartition(".")[2] for setting in by_code(result)["faster_training"]["settings"]] == [
        "use_remove_padding=True",
        "ppo_max_token_len_per_gpu (now 3000)",
    ]


@pytest.mark.parametrize(("last_reward", "alarm"), [(0.6, None), (-0.9, "collapse")])
def test_the_watchdog_judges_a_logs_rewards(saved, last_reward, alarm):
    rewards = [-0.6 + 0.02 * step + 0.02 * (step % 3) for step in range(60)] + [last_reward] * 15
    rows = (verl_fields({"critic/score/mean": reward}, gen=20, update_actor=30) for reward in rewards)
    result = advise(saved("".join(verl_line(number, row) for number, row in enumerate(rows, 1))))
    learning = result["learning"]
    assert (learning["steps"], learning["last_reward"], learning["alarm"]) == (75, pytest.approx(last_reward), alarm)
    assert learning["first_reward"] < -0.4
    assert (learning["alarm_step"] or 61) > 60
    assert ("raised a collapse at step" in words.report(result).replace("\n", " ")) == bool(alarm)


@pytest.mark.parametrize(
    ("episode", "environment_s"),
    [
        ({"timing_s/agent_loop/slowest/generate_sequences": 15, "timing_s/agent_loop/slowest/tool_calls": 80}, 80),
        ({"timing_s/agent_loop/slowest/generate_sequences": 50, "timing_s/agent_loop/slowest/tool_calls": 150}, 75),
        ({"fully_async/processing_time/avg": 3, "timing_s/agent_loop/tool_calls/mean": 7}, 70),
    ],
)
def test_tool_calls_inside_the_wait_are_the_environment(saved, episode, environment_s):
    result = advise(saved(verl_log(verl_fields(episode, gen=100, update_actor=20))), trainers=8)
    assert timed(result) == {"sampling": 100 - environment_s, "training": 20, "environment": environment_s}
    assert (result["bottleneck"], list(by_code(result))) == ("environment", ["faster_environment"])


def test_more_samplers_do_not_shorten_the_reward_in_a_batch(saved):
    """With 2 samplers a batch takes 4 x 20 / 2 + 60 s, and 6 trainers take 4 x 180 / 6 s."""
    episode = {"timing_s/agent_loop/slowest/generate_sequences": 20, "timing_s/agent_loop/slowest/compute_score": 60}
    fields = verl_fields(episode, gen=0, generate_async=80, update_actor=180)
    advice = by_code(advise(saved(verl_log(fields)), trainers=4, samplers=4))["move_gpus"]
    assert (advice["change"][:10], advice["speedup"]) == ("Train on 6", pytest.approx(1.5))


def test_without_a_gpu_count_no_split_is_predicted(saved):
    result = advise(saved(verl_log(verl_fields(gen=40, update_actor=88) | {"response_length/mean": 220})))
    advice = by_code(result)["go_asynchronous"]
    assert (advice["speedup"], "%" in advice["change"], "at least 4." in advice["why"]) == (None, False, True)
    assert any("--trainers" in gap for gap in result["unknown"])


CONFIG = {
    "actor_rollout_ref": {"model": {"template": "{% if x %}'}"}, "rollout": {"n_gpus_per_node": 8, "nnodes": 0}},
    "rollout": {"n_gpus_per_node": 4, "nnodes": 1},
    "trainer": {"logger": ["console", "wandb"], "n_gpus_per_node": 2, "nnodes": 2, "profile": {}},
    "unused_reward_model": {"n_gpus_per_node": 8, "nnodes": 3, "rollout": {"n_gpus_per_node": 8, "nnodes": 3}},
}
COMMAND = "+ python3 -m main trainer.nnodes=2 trainer.n_gpus_per_node=2 rollout.nnodes=1 rollout.n_gpus_per_node=4"


@pytest.mark.parametrize("start", [pprint.pformat(CONFIG, width=30), pprint.pformat(CONFIG, width=900), COMMAND])
def test_the_split_comes_from_the_logs_config_unless_it_is_given(saved, start):
    head = "".join(f"(TaskRunner pid=1) {line}\n" for line in start.splitlines())
    path = saved(head + verl_log(verl_fields(gen=0, generate_async=40, update_actor=200)))
    assert by_code(advise(path))["move_gpus"]["change"].endswith("not 4 and 4.")
    assert by_code(advise(path, trainers=2, samplers=6))["move_gpus"]["change"].endswith("not 2 and 6.")


SECONDS = st.just(0.0) | st.floats(0.01, 1e4)
SHARE, COUNT = st.none() | st.floats(0, 1), st.none() | st.integers(1, 64)


@given(
    st.builds(
        Step,
        SECONDS,
        st.floats(0.01, 1e4),
        *[st.none() | SECONDS] * 2,
        *[SHARE] * 4,
        **dict.fromkeys(["reward", "environment", "checkpoint", "batch_s"], st.none() | SECONDS),
    ),
    st.sampled_from(["synchronous", "colocated", "asynchronous", None]),
    COUNT,
    COUNT,
)
def test_every_run_gets_a_printable_report_whose_predictions_keep_within_their_limits(step, mode, trainers, samplers):
    result = diagnose(Run("verl", [step], mode, SEPARATE_ASYNC, trainers, samplers), Hints()).as_result()
    assert "nan" not in words.report(json.loads(json.dumps(result, allow_nan=False)))
    for advice in result["advice"]:
        assert (advice["speedup_limit"] or 1) >= 1
        if advice["speedup"] and advice["speedup_limit"]:
            assert advice["speedup"] <= advice["speedup_limit"] * (1 + 1e-9)
