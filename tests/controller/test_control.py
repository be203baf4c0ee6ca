"""The controller in a closed loop, on the simulator; and on observations that have been tampered with."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import trimtab.scheduling.control_loop
from controller.knobs import KNOBS
from controller.model.latency import LatencyCurve
from controller.observation import DecodeReading, SamplerReading
from controller.policy import KnobPolicy
from controller.signals.pace import Pace
from tests.scenarios import PINNED, Run, scenario, static
from tests.trimtab.commands import ROOT
from trimtab.config.policy_file import load_policy
from trimtab.config.profile import Decode
from trimtab.simulation.baselines import Correction, Informed
from trimtab.simulation.scenario import load_scenario

NAN = float("nan")


@pytest.fixture
def tamper(monkeypatch):
    """Passes each observation through a function on its way to the real controller."""
    decide = trimtab.scheduling.control_loop.decide
    return lambda change: monkeypatch.setattr(
        trimtab.scheduling.control_loop, "decide", lambda p, seen, s, _: decide(p, change(seen), s)
    )


@pytest.mark.parametrize(
    "later", [(), ({"at": 1.0, "response_tokens": 3500},), ({"at": 1.0, "noise_scale_groups": 64},)]
)
def test_from_an_even_split_it_comes_close_to_knowing_the_workload(later):
    workload = scenario(*later, target_progress=120)
    assert Informed(workload, 0, Correction()).run(free_moves=True)["hours"] / Run(workload).hours > 0.93


@pytest.mark.parametrize("seed", range(3))
def test_a_steady_load_settles(seed):
    run = Run(scenario(gpus=32, target_progress=120), seed)
    assert len([move for move in run.moves if move["step"] > len(run.steps) / 5]) <= 3
    assert run.mean("noise_scale_groups") == pytest.approx(16 / run.mean("ess"), rel=0.25)
    assert all(each["reason"] and each["message"] for each in run.decisions)


def test_a_load_that_swings_faster_than_a_move_pays_back_causes_no_thrashing():
    swings = [{"at": index / 16, "zero_advantage_share": 0.85 * (index % 2)} for index in range(1, 17)]

    def moves(move_s):
        profile = {"base": "h100-qwen3-8b", "move_s": move_s}
        return Run(scenario(*swings, gpus=32, profile=profile, target_progress=200), lending={"mode": "pinned"}).moves

    assert len(moves(300.0)) <= 2 < 6 <= len(moves(1.0))


def test_the_batch_and_the_learning_rate_follow_the_noise():
    run = Run(scenario({"at": 0.4}, {"at": 0.6, "noise_scale_groups": 256}, target_progress=100))
    early, late = run.steps[len(run.steps) // 4], run.steps[-1]
    assert late["batch_groups"] > 1.5 * early["batch_groups"]
    assert late["learning_rate"] > 1.2 * early["learning_rate"]


def test_costly_lag_lowers_the_lag():
    cheap, costly = (Run(scenario(first={"ess_decay_per_lag": decay}, target_progress=120)) for decay in (0.0, 0.5))
    assert costly.mean("staleness_mean") < 0.75 * cheap.mean("staleness_mean")


def test_a_loss_that_clips_every_stale_response_is_given_no_lag(tamper):
    def clipped(seen):
        share = 0.5 * (1 - seen.batch.staleness_counts[0] / seen.batch.groups)
        return replace(seen, trainer=replace(seen.trainer, masked_share=share))

    assert Run(scenario(target_progress=30)).mean("staleness_mean") > 1
    tamper(clipped)
    assert Run(scenario(target_progress=30)).mean("staleness_mean") < 0.1


def test_a_slow_sync_is_met_with_larger_steps_not_more_samplers():
    quick, slow = (Run(scenario(event=[{"at": 0.0, "sync_s": seconds}], target_progress=30)) for seconds in (0.5, 60.0))
    assert slow.mean("batch_groups") > 1.5 * quick.mean("batch_groups")
    few, twice_as_many = (
        static(scenario(gpus=gpus, start={"trainers": 4}, event=[{"at": 0.0, "sync_s": 60.0}], target_progress=10))
        for gpus in (12, 20)
    )

    def predicted_step_s(run):  # the goodputs share an estimate of the noise, which differs from run to run
        last = run.steps[-1]
        return last["interval_s"] * last["measured_goodput"] / last["predicted_goodput"]

    assert predicted_step_s(few) < 1.15 * predicted_step_s(twice_as_many)


@pytest.mark.parametrize("past_knee_ms", [0.0, 0.6])
def test_it_finds_a_hinge_in_the_latency_only_where_there_is_one(past_knee_ms):
    decode = {"base_ms": 8.0, "per_sequence_ms": 0.02, "per_kv_token_ms": 3e-5, "knee_sequences": 40.0}
    profile = {"base": "h100-qwen3-8b", "decode": decode | {"past_knee_ms": past_knee_ms}}
    runs = [Run(scenario(profile=profile, start={"concurrency": 128}), seed) for seed in range(3)]
    curves = [LatencyCurve(**run.steps[-1]["latency_curve"]) for run in runs]
    assert {bool(curve.past_knee_s) for curve in curves} == {bool(past_knee_ms)}
    truth = Decode(**profile["decode"]).curve()  # a run that stays below the knee may misplace it, hence the median
    assert np.median([curve(64.0, 6e4) for curve in curves]) == pytest.approx(truth(64.0, 6e4), rel=0.2)


@pytest.mark.parametrize("ceiling", [0, 1, 3])
def test_the_ceiling_wins_over_any_policy(ceiling):
    run = Run(scenario(staleness_ceiling=ceiling, target_progress=20), max_staleness={"min": 6, "max": 20})
    assert max(max(step["max_staleness"], step["staleness_max"]) for step in run.steps) == ceiling


def test_bounds_hold_and_a_lost_node_is_planned_around():
    run = Run(scenario(event=[{"at": 0.3, "gpus": 8}]), batch_groups={"min": 20, "max": 24}, trainers={"min": 4})
    assert all(20 <= step["batch_groups"] <= 24 and step["trainers"] >= 4 for step in run.steps)
    assert run.steps[-1]["trainers"] + run.steps[-1]["samplers"] == 8


def test_conservative_leaves_the_learning_recipe_alone():
    run = Run(scenario(start={"trainers": 14}), **load_policy("conservative").model_dump())
    assert len({(step["batch_groups"], step["max_staleness"], step["learning_rate"]) for step in run.steps}) == 1
    assert run.moves


def test_advise_logs_a_move_and_makes_none():
    run = Run(scenario(start={"trainers": 14}, target_progress=15), **PINNED | {"trainers": {"mode": "advise"}})
    advice = [each for each in run.decisions if each["guard"] == "advise"]
    assert not run.changes
    assert advice[-1]["inputs"]["proposed"]["trainers"] < 14
    assert advice[-1]["predicted_gain"] > 0.5


TAMPERINGS = {
    "missing": lambda seen: replace(seen, samplers=SamplerReading()),
    "nan": lambda seen: replace(seen, trainer=replace(seen.trainer, train_s=NAN, ess=NAN, noise_signal=NAN)),
    "negative": lambda seen: replace(seen, samplers=SamplerReading([DecodeReading(5, 50, 900, 0, -1.0)], -3, -1.0)),
    "endless": lambda seen: replace(seen, trainer=replace(seen.trainer, train_s=1e300, publish_s=float("inf"))),
    "too long": lambda seen: replace(seen, batch=replace(seen.batch, response_tokens=[[10**12] * 8])),
}


@pytest.mark.parametrize("kind", TAMPERINGS)
def test_it_holds_when_signals_are_missing_or_absurd(tamper, kind):
    tamper(TAMPERINGS[kind])
    run = Run(scenario(start={"trainers": 14}, target_progress=10))
    assert {each["reason"] for each in run.decisions} == {"missing_signals"}


def test_one_wild_reading_changes_little(tamper):
    calm = Run(scenario())
    wild = {"noise_variance": 1e9, "noise_signal": -1e9, "publish_s": 1e5}
    tamper(lambda seen: replace(seen, trainer=replace(seen.trainer, **wild)) if seen.step == 40 else seen)
    assert Run(scenario()).hours == pytest.approx(calm.hours, rel=0.04)


def test_a_batch_of_one_group_grows_although_it_gives_no_noise_reading():
    run = Run(scenario(start={"batch_groups": 1}, staleness_ceiling=0, target_progress=10))
    assert run.steps[-1]["batch_groups"] > 8


def test_a_script_leaves_the_rest_of_the_policy_in_force():
    script = [{"step": 2, "trainers": 16}, {"step": 6, "trainers": 8}]
    run = static(scenario(target_progress=10), script=script)
    assert [(run.steps[index]["trainers"], run.steps[index]["lending"]) for index in (4, -1)] == [(16, 1), (8, 0)]


def test_a_value_that_is_pinned_after_a_scripted_move_takes_effect(monkeypatch):
    decide, pinned = trimtab.scheduling.control_loop.decide, KnobPolicy(mode="pinned", value=12)

    def edited_at_step_5(policy, seen, state, _):
        return decide(policy.model_copy(update={"batch_groups": pinned}) if seen.step >= 5 else policy, seen, state)

    monkeypatch.setattr(trimtab.scheduling.control_loop, "decide", edited_at_step_5)
    script, first = [{"step": 2, "batch_groups": 4}], {"mode": "pinned", "value": 8}
    run = static(scenario(target_progress=10), script=script, batch_groups=first)
    assert [step["batch_groups"] for step in run.steps[:7]] == [8, 8, 4, 4, 4, 12, 12]


def test_without_noise_readings_only_the_batch_stays_fixed(tamper):
    tamper(lambda seen: replace(seen, trainer=replace(seen.trainer, noise_signal=None)))
    run = Run(scenario(start={"trainers": 14}, target_progress=20))
    assert {step["batch_groups"] for step in run.steps} == {16}
    assert run.moves


def test_a_collapse_of_ess_tightens_the_limit_at_its_second_step(tamper):
    tamper(lambda seen: replace(seen, trainer=replace(seen.trainer, ess=0.1)) if seen.step in (20, 39, 40) else seen)
    run = Run(scenario(target_progress=30))
    assert [each["step"] for each in run.decisions if each["reason"] == "ess_collapse"] == [40]
    assert run.steps[40]["max_staleness"] == run.steps[39]["staleness_max"] // 2


def test_a_move_that_made_things_worse_is_taken_back():
    # One slot pays for no collectives, so nothing measured there can warn of what a second costs.
    profile = {"base": "h100-qwen3-8b", "min_trainers": 1, "train_sharding_s": 200.0}
    workload = scenario(gpus=8, profile=profile, start={"trainers": 1}, target_progress=25)
    first, *_, last = Run(workload, **PINNED | {"trainers": {}}).moves
    assert (first["reason"], last["after"]["trainers"]) == ("more_trainers", 1)
    assert last["step"] - first["step"] < 12


@pytest.mark.parametrize("seed", range(3))
def test_a_large_gain_is_taken_in_the_first_steps_and_the_reason_gives_both_predictions(seed):
    workload = scenario(first={"response_tokens": 3000}, start={"trainers": 12}, target_progress=4)
    move = Run(workload, seed, **PINNED | {"trainers": {}}).moves[0]
    before, after = (move["inputs"]["predicted"][side]["step_s"] for side in ("before", "after"))
    assert (move["step"] <= 3, after < 0.8 * before) == (True, True)
    assert move["message"].startswith(f"a step takes {before:.3g} s with 12 trainers and should take {after:.3g} s")


def test_it_beats_fixed_settings_on_every_seed_and_a_profile_spares_it_a_costly_move():
    path = ROOT / "examples/tuning/slow-moves.toml"
    with_profile, without = (load_scenario(path, [f"controller_has_profile={given}"]) for given in ("true", "false"))
    informed, blind = ([Run(each, seed) for seed in range(3)] for each in (with_profile, without))
    assert all(max(informed[seed].hours, blind[seed].hours) < static(without, seed).hours / 1.5 for seed in range(3))
    assert not any(run.moves for run in informed) and any(run.moves for run in blind)
    assert sum(run.hours for run in informed) < sum(run.hours for run in blind)


@pytest.mark.parametrize("noise", [16, 300, 10**5])
def test_the_rate_ramps_stays_within_twice_the_jobs_and_never_rises_on_a_bound(noise):
    run = Run(
        scenario(first={"noise_scale_groups": noise}, start={"batch_groups": 4}, target_progress=400 / noise + 0.02)
    )
    rises = [(a, b["learning_rate"] / a["learning_rate"]) for a, b in pairwise(run.steps)]
    assert all(factor <= 1.2501 for _, factor in rises)
    for step, decision in zip(run.steps, run.decisions, strict=False):  # a ramp that has begun goes on to its target
        change = decision["rate_change"]
        assert not (step["noise_is_lower_bound"] and change and change["after"] > max(change["before"], 1e-6))
    assert max(step["learning_rate"] for step in run.steps) <= 2e-6
    assert any(step["noise_is_lower_bound"] for step in run.steps)
    assert noise > 16 or run.steps[-1]["learning_rate"] > 1.3e-6


def test_a_policy_may_let_the_rate_rise_on_a_bound():
    faint = scenario(first={"noise_scale_groups": 1e6}, start={"batch_groups": 4}, target_progress=0.0004)
    steps = Run(faint, learning_rate={"rise_on_bound": True}).steps
    assert any(a["noise_is_lower_bound"] and b["learning_rate"] > a["learning_rate"] for a, b in pairwise(steps))
    assert max(step["learning_rate"] for step in steps) <= 2e-6


def test_a_clear_reading_moves_a_large_batch_at_once_and_noise_alone_moves_nothing(tamper):
    only_the_batch = PINNED | {"batch_groups": {}}
    run = Run(scenario(start={"batch_groups": 1024}, target_progress=5), **only_the_batch)
    assert run.changes[0]["step"] <= 2 and run.changes[0]["after"]["batch_groups"] < 400

    def vague(seen):
        return replace(seen, trainer=replace(seen.trainer, noise_signal=40.0 * (-1) ** seen.step, noise_variance=16.0))

    tamper(vague)
    assert not Run(scenario(start={"batch_groups": 32}, target_progress=4), **only_the_batch).changes


@pytest.mark.parametrize("seed", range(3))
def test_no_knob_goes_there_and_back_and_changes_are_checked(seed):
    run = Run(scenario(timing_noise=0.2, first={"length_sigma": 0.4}), seed)
    for knob in KNOBS:
        moves = [(each["step"], each["after"][knob] - each["before"][knob]) for each in run.changes]
        moves = [move for move in moves if move[1]]
        assert all(later - earlier > 20 or a * b > 0 for (earlier, a), (later, b) in pairwise(moves)), knob
    checks = [each["check"] for each in run.decisions if each["check"]]
    assert checks[0]["step"] == run.changes[0]["step"]
    assert len(checks) >= len(run.changes) / 2


def test_a_larger_batch_whose_steps_are_slow_is_taken_back_by_the_planner(tamper):
    def slow_when_large(seen):
        trainer = seen.trainer if seen.step > 8 else replace(seen.trainer, noise_signal=None)  # time the first batch
        return replace(seen, trainer=trainer, interval_s=seen.interval_s * (5 if seen.knobs.batch_groups > 8 else 1))

    tamper(slow_when_large)
    workload = scenario(first={"noise_scale_groups": 64}, start={"batch_groups": 8}, target_progress=10)
    run = Run(workload, **PINNED | {"batch_groups": {}})
    assert run.changes[0]["reason"] == "larger_batch"
    back = next(each for each in run.changes if each["after"]["batch_groups"] <= 8)
    assert (back["reason"], back["step"] - run.changes[0]["step"] <= 12) == ("smaller_batch", True)
    assert np.mean([step["batch_groups"] <= 8 for step in run.steps[back["step"] :]]) > 0.85


def test_a_slow_judge_is_named_and_no_gain_is_promised_from_staleness():
    profile = {"base": "h100-qwen3-8b", "reward_s": 10.0}
    run = Run(scenario(profile=profile, reward_workers=2, target_progress=15))
    (warning,) = [each["warning"] for each in run.decisions if each["warning"]]
    assert "reward.workers, which is 2" in warning
    assert run.mean("max_staleness") < run.steps[0]["max_staleness"] + 0.5  # at a batch of 2, it wanders by a step


def test_the_pace_under_a_slow_judge_is_predicted():
    profile = {"base": "h100-qwen3-8b", "reward_s": 10.0}
    run = Run(scenario(profile=profile, reward_workers=2, target_progress=15), **PINNED)
    later = run.steps[len(run.steps) // 5 :]
    measured = np.average([step["measured_goodput"] for step in later], weights=[step["interval_s"] for step in later])
    assert run.mean("predicted_goodput") == pytest.approx(measured, rel=0.1)


def test_a_model_that_thinks_sampling_is_twice_as_fast_is_corrected_by_the_step_times(tamper, monkeypatch):
    def engines_seem_faster(seen):
        decode = [each._replace(seconds=each.seconds / 2) for each in seen.samplers.decode]
        return replace(seen, samplers=replace(seen.samplers, decode=decode))

    tamper(engines_seem_faster)
    workload = scenario(first={"response_tokens": 2500}, target_progress=30)
    corrected_hours = sum(Run(workload, seed).hours for seed in range(2))
    monkeypatch.setattr(Pace, "correction", lambda _: None)
    assert corrected_hours < 0.95 * sum(Run(workload, seed).hours for seed in range(2))
