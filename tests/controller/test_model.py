"""Laws of the performance model."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.knobs import Knobs
from controller.model.goodput import Learning
from controller.model.latency import LatencyCurve, fit_latency
from controller.model.pipeline import Settings, predict
from controller.model.search import search, settings_of
from controller.model.workload import Workload
from controller.planner import goodput
from controller.signals.estimates import Estimates
from trimtab.config.profile import load_profile
from trimtab.simulation.lognormal import lognormal_lengths

COSTS = load_profile("h100-qwen3-8b").costs()
workloads = st.builds(
    lambda mean, skipped: Workload(8, 300, lognormal_lengths(mean, 0.8, 0.5, 8, 16384), skipped),
    st.integers(100, 12000),
    st.floats(0, 0.9),
)
knobs = st.builds(Knobs, st.integers(3, 30), st.integers(1, 500), st.integers(0, 8), st.integers(4, 512))


def step_s(work, slots, candidate, costs=COSTS):
    return predict(costs, work, slots, settings_of(candidate)).step_s[0]


@given(st.lists(st.tuples(st.integers(1, 512), st.integers(0, 10**6), st.floats(1e-4, 10)), min_size=1, max_size=12))
def test_latency_is_positive_and_never_falls_however_few_or_noisy_the_points(points):
    curve = fit_latency(*np.array(points, dtype=float).T)
    sequences = np.geomspace(1, 4096, 40)
    for context in (1, 5000):
        latency = curve(sequences, sequences * context)
        assert (latency > 0).all()
        assert (np.diff(latency) >= 0).all()


@pytest.mark.parametrize("truth", [LatencyCurve(8e-3, 7e-5, 5e-8), LatencyCurve(8e-3, 1e-5, 5e-8, 128, 2e-4)])
def test_a_hinge_is_fitted_only_where_the_data_shows_one(truth):
    rng = np.random.default_rng(0)
    sequences = np.repeat(np.arange(16.0, 400, 16), 3)
    kv_tokens = sequences * rng.uniform(200, 2000, len(sequences))
    seconds = truth(sequences, kv_tokens) * rng.normal(1, 0.01, len(sequences))
    seconds[5] *= 4  # a pause
    fitted = fit_latency(sequences, kv_tokens, seconds)
    assert fitted.knee_sequences == truth.knee_sequences
    assert fitted(sequences, kv_tokens) == pytest.approx(truth(sequences, kv_tokens), rel=0.02)


@given(workloads, knobs)
def test_more_samplers_a_higher_limit_or_faster_hardware_never_predict_a_slower_step(work, candidate):
    now = step_s(work, 32, candidate) * 1.02  # the fixed point is solved to about a percent
    assert step_s(work, 40, candidate) <= now
    assert step_s(work, 32, candidate._replace(max_staleness=candidate.max_staleness + 1)) <= now
    assert step_s(work, 32, candidate, replace(COSTS, latency=COSTS.latency.slowed(0.5))) <= now


@given(workloads, knobs, st.booleans())
def test_a_step_takes_at_least_each_roles_time_and_lag_stays_under_the_limit(work, candidate, lending):
    prediction = predict(COSTS, work, 32, settings_of(candidate._replace(lending=int(lending))))
    assert prediction.step_s >= max(prediction.trainer_s, prediction.sampler_s)
    assert 0 <= prediction.lag <= candidate.max_staleness


def test_progress_is_the_batchs_share_of_batch_plus_noise_and_lag_only_costs():
    learning = Learning(32, 32, lag_variance=(0.1, 0.01), rate_scale_bounds=(0.01, 100))
    batches = np.array([8.0, 32, 96])
    assert learning.progress(batches, np.zeros(3)) == pytest.approx([0.2, 0.5, 0.75])
    assert (np.diff(learning.progress(np.full(5, 32.0), np.arange(5.0))) < 0).all()


@pytest.mark.parametrize("mean_tokens", [500, 2000, 8000])
def test_the_search_matches_brute_force_and_more_gpus_never_give_less(mean_tokens):
    work = Workload(8, 300, lognormal_lengths(mean_tokens, 0.8, 0.5, 8, 16384))
    truth, speeds = Estimates(COSTS, work, Learning(32, 16, (0.02, 0.005), 0.005, (0.25, 4)), True), []
    for slots in (8, 16, 64):
        space = {"trainers": (3, slots - 1), "batch_groups": (1, 4096), "max_staleness": (0, 8)}
        best = search(lambda s, n=slots: goodput(truth, n, s), space | {"concurrency": (1, 512), "lending": (0, 0)})
        axes = (range(3, slots), np.geomspace(4, 512, 20).round(), (2, 4, 8), np.geomspace(8, 512, 12).round(), [0])
        grid = Settings(*np.array(np.meshgrid(*axes), dtype=float).reshape(5, -1))
        speeds.append(goodput(truth, slots, settings_of(best))[0])
        assert speeds[-1] > 0.98 * goodput(truth, slots, grid).max()
    assert speeds == sorted(speeds)
