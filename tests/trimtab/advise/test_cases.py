"""The right result of each `advise-*` input in `tests/cases`."""

import pytest

from tests.trimtab.advise.logs import advise, by_code, timed
from tests.trimtab.commands import ROOT
from trimtab.advise import words
from trimtab.errors import InputError

CASES = ROOT / "tests/cases"


def case(name, file="train.log", **hints):
    result = advise(CASES / f"advise-{name}" / file, **hints)
    assert result["warnings"] == []
    assert list(result["seconds"]) == ["sampling", "training", "weight_sync", "reward", "environment", "checkpoint"]
    return result


def test_a_slow_reward_is_not_training():
    result = case("slow-reward")
    assert (result["bottleneck"], result["advice"][0]["code"]) == ("reward", "faster_reward")
    assert "The bottleneck is the reward, at 57% of a step." in words.report(result)


def test_a_reward_inside_gen_is_not_sampling_and_asks_for_no_gpus():
    result = case("reward-inside-gen")
    assert (result["bottleneck"], list(by_code(result))) == ("reward", ["faster_reward"])
    assert (result["seconds"]["reward"], result["seconds"]["sampling"]) == pytest.approx((170, 21), abs=1)


def test_an_occasional_stall_counts_for_its_share_of_the_wall_time():
    result = case("occasional-stall")
    assert (result["bottleneck"], result["seconds"]["weight_sync"], result["step_s"]) == ("weight_sync", 302, 407)
    assert "74%" in result["findings"][0]
    assert "10 of the 30 steps" in result["findings"][1]


def test_idle_one_step_off_samplers_give_gpus_to_the_trainer():
    result = case("one-step-off", trainers=4, samplers=4)
    assert (result["bottleneck"], result["findings"][1]) == (
        "training",
        "The samplers work for 40.2 s of a step's 203 s.",
    )
    advice = by_code(result)["move_gpus"]
    assert [setting[-1] for setting in advice["settings"]] == ["6", "2"]
    assert advice["speedup"] == pytest.approx(1.5, abs=0.02)
    assert "from sampling to training" in by_code(case("one-step-off"))["move_gpus"]["change"]


def test_going_asynchronous_loses_on_the_logs_own_two_gpus():
    advice = by_code(case("gpu-count"))["go_asynchronous"]
    assert advice["change"].endswith("the best split of these 2, 1:1, is slower.")
    assert advice["speedup"] == pytest.approx(128.5 / (2 * 88.3), abs=0.01)


def test_wrapped_lines_read_as_whole_lines(saved):
    result = case("wrapped-lines")
    assert (result["steps"], result["bottleneck"]) == (4, "sampling")
    assert result == advise(saved((CASES / "advise-wrapped-lines/train.log").read_text().replace("\n - ", " - ")))


@pytest.mark.parametrize(
    ("file", "framework", "seconds"),
    [
        ("slime.log", "slime", {"sampling": 77, "training": 30, "weight_sync": 3}),
        ("areal.log", "areal", {"sampling": 70, "training": 25, "weight_sync": 3}),
        ("wandb_export.csv", "verl", {"sampling": 74.5, "training": 40}),
    ],
)
def test_other_formats_are_read(file, framework, seconds):
    result = case("other-formats", file)
    assert (result["framework"], result["steps"], result["bottleneck"]) == (framework, 8, "sampling")
    assert timed(result) == seconds


def test_formats_without_phases_are_named_and_get_no_verdict():
    result = case("other-formats", "trainer_state.json")
    assert (result["framework"], result["steps"], result["step_s"], result["bottleneck"]) == ("trl", 8, 20, None)
    assert 'report_to="wandb"' in words.report(result)
    with pytest.raises(InputError, match=r"prime-rl's console log.*metrics\.jsonl"):
        case("other-formats", "prime_rl_console.log")


def test_busy_samplers_are_the_bottleneck_although_training_takes_longer_than_the_wait():
    result = case("samplers-limit", "slime.log", trainers=1, samplers=2)
    assert (result["bottleneck"], list(by_code(result))) == ("sampling", ["faster_sampling"])


def test_the_start_up_wait_of_a_job_that_overlaps_is_no_reason_to_overlap():
    result = case("first-step", "slime.log", trainers=1, samplers=3)
    assert (result["step_s"], "overlap" in by_code(result)) == (61.5, False)


def test_an_asynchronous_job_would_not_offload():
    advice = by_code(case("offload-kept", "slime.log", trainers=4))["go_asynchronous"]
    assert advice["change"].endswith("train on 1 of the 4 GPUs and sample on 3.")
    assert advice["speedup"] == pytest.approx(1.22, abs=0.01)


def test_an_older_trl_is_named():
    with pytest.raises(InputError, match=r"older TRL.*Upgrade TRL.*report_to"):
        case("old-trl", "trainer_state.json")


def test_older_verl_scores_inside_its_timer_for_advantages():
    assert case("reward-inside-adv")["bottleneck"] == "reward"
