import math
from collections import Counter

import pytest

from tests.scenarios import changed
from tests.trimtab.commands import ROOT
from tests.trimtab.monitoring.scraping import by_name, replay
from trimtab.monitoring.catalogue import ENVIRONMENT_GAUGES, GAUGES
from trimtab.monitoring.metrics import Metrics


def under(values, prefix):
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def test_the_counters_and_histograms_agree_with_the_runs_own_account(simulated):
    found, summary = by_name(replay(simulated, Metrics()).collect()), simulated.summary
    steps, groups = simulated.steps, simulated.steps[-1]["ledger"]
    assert found["steps_total"] == found["step"] == summary["steps"]
    assert found["step_duration_seconds_sum"] == pytest.approx(steps[-1]["time_s"])
    assert sum(under(found, "slot_seconds_total/").values()) == pytest.approx(16 * steps[-1]["time_s"])
    assert found["groups_trained_total"] == found["staleness_versions_count"] == summary["groups"]["trained"]
    assert found["groups_issued_total"] == sum(under(found, "ledger_groups/").values()) == groups["issued"]
    assert found["role_moves_total"] == summary["role_moves"] > 0
    assert found["staleness_versions_sum"] == pytest.approx(sum(s["staleness_mean"] * s["groups"] for s in steps))
    lengths = [length for step in steps for group in step["response_tokens"] for length in group]
    assert found["response_length_tokens_bucket/4096.0"] == len(lengths) > lengths.count(4096) > 0
    assert found["response_length_tokens_bucket/512.0"] == sum(length <= 512 for length in lengths)
    assert found["generated_tokens_total"] >= found["response_length_tokens_sum"] == sum(lengths)


def test_decisions_are_counted_by_reason_and_knobs_by_direction(simulated):
    found = by_name(replay(simulated, Metrics()).collect())
    assert under(found, "decisions_total/changed/") == Counter(each["reason"] for each in simulated.shown)
    assert sum(under(found, "decisions_total/").values()) == len(simulated.decisions)
    assert under(found, "guarded_decisions_total/") == Counter(d["guard"] for d in simulated.decisions if d["guard"])
    down = sum(move["after"]["trainers"] < move["before"]["trainers"] for move in simulated.moves)
    assert found["knob_changes_total/down/trainers"] == down > 0
    assert found["knob_changes_total/up/trainers"] == len(simulated.moves) - down


def test_the_fitted_curve_follows_the_measured_latency(simulated):
    found = by_name(replay(simulated, Metrics()).collect())
    latency = under(found, "decode_mean_latency_seconds/")
    assert latency["fitted"] == pytest.approx(latency["measured"], rel=0.2)
    assert 0 < found["kv_cache_usage_ratio"] <= 1
    assert sum(under(found, "bottleneck/").values()) == 1


def test_a_simulation_feeds_every_gauge_but_those_of_real_training(simulated):
    served = {family.name for family in replay(simulated, Metrics()).collect()}
    of_learning = {"reward_mean", "reward_trend", "gradient_norm", "collapsed", "entropy_nats", "clipped_tokens_ratio"}
    missing = {each.name for each in GAUGES if f"trimtab_{each.name}" not in served}
    of_gain = {"reward_gain", "reward_gain_error", "run_reward_gain", "run_reward_gain_error"}
    of_gain |= {"run_reward_gain_bridged"}
    assert missing == of_learning | of_gain | {"kl_nats", "kl_by_lag_nats", "kl_from_start_nats", "plateau"}


def test_a_gain_that_is_missing_is_absent_and_the_distance_keeps_its_last_reading(simulated):
    metrics, step = Metrics(), simulated.records.steps[0]
    total = {"reward_gain_sum": 0.25, "reward_gain_sum_error": 0.5, "reward_gain_steps": 3}
    metrics.step(changed(step, reward_gain=-0.125, reward_gain_error=0.25, kl_from_start=0.75, **total))
    assert by_name(metrics.collect())["reward_gain"] == -0.125
    metrics.step(changed(step, **total))
    found = by_name(metrics.collect())
    assert not found.keys() & {"reward_gain", "reward_gain_error"}
    assert (found["run_reward_gain"], found["run_reward_gain_steps"], found["kl_from_start_nats"]) == (0.25, 3, 0.75)


def test_an_alarm_has_its_cause_for_as_long_as_it_lasts(simulated):
    metrics, step = Metrics(), changed(simulated.records.steps[0], collapsed=False)
    metrics.step(changed(step, alarm="warning", alarm_cause="the entropy rose"))
    metrics.step(changed(step, alarm="warning", alarm_cause="the entropy rose further"))
    assert under(by_name(metrics.collect()), "alarm/") == {"the entropy rose/warning": 1, "/collapse": 0}
    metrics.step(changed(step, plateau="solved"))
    found = by_name(metrics.collect())
    assert under(found, "alarm/") == {"/warning": 0, "/collapse": 0}
    assert under(found, "plateau/") == {"stalled": 0, "solved": 1}


def test_a_gauge_is_absent_until_measured_and_then_keeps_its_last_reading(simulated):
    metrics, step = Metrics(clock=iter([100.0, 101.0, 102.0, 103.0]).__next__), simulated.records.steps[0]
    assert not by_name(metrics.collect()).keys() & {"step", "last_step_timestamp_seconds"}
    metrics.step(changed(step, ess=None))
    assert "ess_ratio/token" not in by_name(metrics.collect())
    metrics.step(changed(step, ess=0.8, eval_reward_mean=0.5))
    metrics.step(changed(step, ess=math.nan))
    found = by_name(metrics.collect())
    assert (found["ess_ratio/token"], found["reward_mean/eval"]) == (0.8, 0.5)
    assert (found["start_time_seconds"], found["last_step_timestamp_seconds"]) == (100, 103)


def test_no_counter_goes_back_at_a_recovery_and_repeated_work_counts_again(simulated):
    metrics, steps, before = Metrics(), simulated.records.steps[:20] + simulated.records.steps[10:], {}
    for step in steps:
        metrics.step(step)
        now = by_name(family for family in metrics.collect() if family.type != "gauge")
        assert all(now[key] >= value for key, value in before.items())
        before = now
    assert before["steps_total"] == len(steps)
    assert before["groups_trained_total"] == sum(step.groups for step in steps)
    assert before["groups_issued_total"] > steps[-1].ledger["issued"]


def test_a_resumed_run_does_not_count_earlier_work_as_a_burst(simulated):
    metrics, (first, second) = Metrics(), simulated.records.steps[20:22]
    metrics.step(first)
    metrics.step(second)
    found = by_name(metrics.collect())
    assert found["groups_issued_total"] == second.ledger["issued"] - first.ledger["issued"]
    assert found["ledger_issued_groups"] == second.ledger["issued"]


def test_the_manual_names_every_metric(simulated):
    metrics, manual = replay(simulated, Metrics()), (ROOT / "docs" / "monitoring.md").read_text()
    metrics.run = "first"
    metrics.step(changed(simulated.records.steps[-1], reward_mean=1.0, grad_norm=1.0, collapsed=False))
    names = [each.name.removeprefix("trimtab_") + "_total" * (each.type == "counter") for each in metrics.collect()]
    names += [gauge.name for gauge in GAUGES + ENVIRONMENT_GAUGES]
    assert [name for name in names if f"`{name}`" not in manual] == []
