import pytest

from benchmarks import published_data, steady_state
from controller.model.costs import Costs
from controller.model.latency import LatencyCurve
from tests.scenarios import Run, scenario, static
from tests.trimtab.commands import ROOT
from trimtab.simulation.engine import DecodeSums, SimulatedEngine
from trimtab.simulation.events import Events
from trimtab.simulation.rollouts import Group

SYNC = {"lending": {"mode": "pinned", "use": "always"}}


@pytest.fixture
def data():
    if not (folder := ROOT.parent / "shared/data").exists():
        pytest.skip("the public data is not beside this checkout")
    return folder


@pytest.fixture(scope="module")
def calm():
    return static(scenario(target_progress=20))


def test_an_engine_takes_as_long_as_a_token_by_token_loop():
    curve, lengths, prompt, seats = LatencyCurve(1.0, 0.1, 0.01, 2, 0.5), [7, 3, 12, 1, 9, 4], 5, 3
    waiting, running, expected = list(lengths), [], prompt * 0.2 + 10
    while waiting or running:
        while waiting and len(running) < seats:
            running.append([0, waiting.pop(0)])
        expected += curve(len(running), sum(prompt + made for made, _ in running))
        running = [[made + 1, length] for made, length in running if made + 1 < length]

    events, done = Events(), []
    readings = [DecodeSums() for _ in range(9)]
    engine = SimulatedEngine(
        events, Costs(curve, 0.2, 10**6, 0, 0), readings, lambda _, w: w and done.append(events.now)
    )
    engine.set_concurrency(seats)
    group = Group(0, prompt, lengths, False, 0, left=len(lengths))
    engine.submit([(group, prompt + length, length) for length in lengths])
    events.at(8.3, lambda _: engine.pause(10, version=1))
    events.run()
    assert done == [pytest.approx(expected)]
    assert sum(reading.sequences for reading in readings) == sum(lengths)


def test_the_same_seed_gives_the_same_run():
    first, again, other = (Run(scenario(target_progress=15), seed) for seed in (1, 1, 2))
    assert (first.steps, first.decisions) == (again.steps, again.decisions)
    assert first.hours != other.hours


def test_a_step_adds_its_share_of_batch_plus_noise():
    run = static(scenario(first={"ess_decay_per_lag": 0, "bias_per_lag": 0}, target_progress=10))
    assert run.steps[-1]["progress"] == pytest.approx(
        sum(step["groups"] / (step["groups"] + 16) for step in run.steps), 1e-3
    )


def test_bias_costs_progress_and_shows_in_no_signal():
    plain, biased = (static(scenario(first={"bias_per_lag": bias}, target_progress=10)) for bias in (0, 0.2))
    assert biased.hours > 1.2 * plain.hours
    unseen = dict.fromkeys(("progress", "share", "remaining_s"))
    assert [step | unseen for step in plain.steps] == [step | unseen for step in biased.steps[: len(plain.steps)]]


@pytest.mark.parametrize(
    "event", [{"gpus": 10}, {"gpus": 5}, {"decode_slowdown": 2}, {"train_slowdown": 3}, {"sync_s": 30}]
)
def test_every_event_slows_the_run_and_loses_no_group(calm, event):
    hit = static(scenario(event=[{"at": 0.3, **event}], target_progress=20))
    assert hit.hours > 1.15 * calm.hours
    assert hit.summary["groups"]["dropped"] == hit.summary["groups"]["failed"] == 0
    assert max(step["staleness_max"] for step in hit.steps) <= 4


def test_a_small_kv_cache_preempts_and_is_never_overfilled():
    profile = {"base": "h100-qwen3-8b", "kv_capacity_tokens": 12_000}
    run = static(scenario(profile=profile, target_progress=10))
    assert run.summary["preemptions"] > 0
    assert all(each["kv_tokens"] / each["steps"] <= 12_000 for step in run.steps for each in step["decode"])


def test_lending_helps_a_starved_trainer():
    starved = scenario(start={"trainers": 12, "batch_groups": 64}, target_progress=20)
    assert static(starved, lending={"mode": "pinned", "use": "when_starved"}).hours < 0.75 * static(starved).hours


@pytest.mark.parametrize("at_update", ["continue", "restart"])
def test_length_aware_batches_shrink_the_bubble_and_train_every_prompt(at_update):
    def run(limit, **policy):
        start = {"batch_groups": 32, "concurrency": 32, "max_staleness": limit}
        return static(scenario(gpus=8, start=start, target_progress=30), **SYNC, **policy)

    plain, pooled = run(0), run(7, batching={"pool_batches": 8, "at_update": at_update})
    assert pooled.summary["bubble_ratio"] < plain.summary["bubble_ratio"] / 2
    whole_pools = pooled.steps[: len(pooled.steps) // 8 * 8]
    lengths = [step["response_tokens_mean"] for step in whole_pools]
    assert sum(lengths) / len(lengths) == pytest.approx(plain.mean("response_tokens_mean"), rel=0.1)
    assert sum(lengths[::8]) < sum(lengths[7::8])
    assert (max(step["staleness_max"] for step in pooled.steps) == 0) == (at_update == "restart")


@pytest.mark.parametrize(("gpus", "response_tokens"), [(8, 2000), (16, 600), (64, 2000), (64, 8000)])
def test_at_steady_state_it_agrees_with_the_closed_form(gpus, response_tokens):
    *_, throughput_error, lag_error = steady_state.agreement(gpus, response_tokens, "async")
    assert abs(throughput_error) < 0.05
    assert abs(lag_error) < 0.6


def test_a_higher_limit_has_diminishing_returns():
    _, one, two, four, eight = published_data.speed_by_limit([0, 1, 2, 4, 8], steps=12)
    assert one - 1 > two - one > eight - four > -0.03


def test_applied_computes_six_runs(data):
    for measured, formula, simulated in published_data.staleness_rows(data):
        assert (formula, simulated) == pytest.approx((measured, measured), abs=0.35)


def test_latency_on_rows_left_out_of_the_fit(data):
    for name, points in published_data.latency_points(data).items():
        assert published_data.held_out_error(points) < (0.08 if name.endswith("Qwen3-32B") else 0.05)
