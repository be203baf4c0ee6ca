"""The learning rate's brakes, through the public `Controller`, which shares them with every kind of run."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from controller.knobs import Knobs
from controller.model.goodput import Learning
from controller.policy import Policy
from controller.rate import after_collapse
from controller.signals.gain import LASTING
from controller.state import initial_state
from trimtab.config.profile import load_profile
from trimtab.control import Controller, load_policy
from trimtab.errors import InputError

GROUPS = 16
ABSURD = (1e30, 1e300, -1.0, 0.0, 1e-300, float("nan"), float("inf"))
CLEAR = {"noise_signal": 1.0, "noise_variance": 1.0}


def autopilot(**options):
    return Controller("autopilot", knobs={}, fixed={"batch_groups": GROUPS}, quiet=True, **options)


def learning(controller, rng, step_kl=1e-7, **signals):
    """A step of a healthy run whose rate is far too low."""
    kl = step_kl * (controller.learning_rate_scale * signals.get("schedule_scale", 1)) ** 2
    rewards = rng.binomial(8, 0.4, GROUPS) / 8
    return {"step_s": 1, "step_kl": kl + signals.get("kl_floor", 0), "entropy": 1.0, "rewards": rewards} | signals


def scales(controller, steps, signals):
    rng, found = np.random.default_rng(0), [controller.learning_rate_scale]
    for step in range(steps):
        found.append(controller.step(**signals(step, rng)).learning_rate_scale)
    return found


def without_evidence(kind, controller, rng):
    sound = learning(controller, rng)
    return {
        "empty": {"step_s": 1, "step_kl": 0.0, "entropy": 1.0, "rewards": [0.0] * GROUPS},
        "solved": sound | {"step_kl": 1e-9, "rewards": [1.0] * GROUPS},
        "equal": sound | {"equal_groups": GROUPS},
        "missing": sound | {"step_kl": None},
        "faint": sound | {"step_kl": 1.5e-3, "kl_floor": 1e-3},
        "absurd": sound | {"step_kl": rng.choice(ABSURD), "entropy": rng.choice(ABSURD), "kl_floor": 1e30},
    }[kind]


@pytest.mark.parametrize("seed", range(40))
def test_the_rate_never_rises_without_evidence(seed):
    rng, controller = np.random.default_rng(seed), autopilot()
    kinds = ["sound", "sound", "noisy", "empty", "solved", "equal", "missing", "faint", "absurd"]
    rose_at, has_reading = 0, False
    for step, kind in enumerate(np.repeat(rng.choice(kinds, 24), rng.integers(1, 9, 24)), 1):
        before = controller.learning_rate_scale
        if kind in ("sound", "noisy"):
            scatter = np.exp(rng.normal(0, 3 * (kind == "noisy")))
            signals = learning(controller, rng, 1e-5 * scatter, entropy=rng.uniform(0.9, 1.1), kl_floor=0.0)
        else:
            signals = without_evidence(kind, controller, rng)
        decision = controller.step(**signals)
        after = decision.learning_rate_scale
        has_reading = has_reading or "a step moves" in decision.message
        if kind in ("empty", "solved", "equal"):
            assert after <= before
        elif kind not in ("sound", "noisy"):  # a run that has never seen its drift uses the job's rate
            assert after <= (before if has_reading else max(before, 1))
        if after > max(before, 1):
            assert before >= 1 and after <= 2 * before and step - rose_at >= 2
        rose_at = step if after > before else rose_at
    json.dumps(controller.state_dict(), allow_nan=False)


def test_a_rate_that_is_far_too_low_goes_to_the_jobs_and_then_doubles():
    controller = autopilot()
    found = scales(controller, 30, lambda _, rng: learning(controller, rng))
    assert list(dict.fromkeys(found)) == pytest.approx([0.03, 0.3, 1, 2, 4, 8, 16, 32, 64, 100])


def test_a_doubling_waits_for_samples_from_the_weights_that_the_last_one_made():
    controller = Controller("autopilot", knobs={}, fixed={"batch_groups": GROUPS, "max_staleness": 6}, quiet=True)
    found = scales(controller, 40, lambda _, rng: learning(controller, rng, staleness=6))
    rises = [step for step, (before, after) in enumerate(pairwise(found)) if after > before and after >= 1]
    assert len(rises) > 3 and min(np.diff(rises)) > 7


@pytest.mark.parametrize(
    "trouble",
    [
        lambda step: {"entropy": 1.5**step},
        lambda step: {"kl_floor": 1e-3 * 1.5**step, "step_kl": 1e-3},
        lambda step: {"entropy": None},
        lambda step: {"entropy": 1e30},
        lambda step: {"equal_groups": GROUPS - 1},
        lambda step: {"rewards": [0.0] * (GROUPS - 1) + [0.125]},
    ],
    ids=["entropy rises", "gap rises", "entropy is missing", "entropy is absurd", "task is solved", "reward falls"],
)
def test_a_sign_of_trouble_stops_the_doublings(trouble):
    controller = autopilot()
    sound = scales(controller, 8, lambda _, rng: learning(controller, rng, kl_floor=0.0))[-1]
    found = scales(controller, 8, lambda step, rng: learning(controller, rng, **trouble(step + 1)))
    assert sound > 1 and max(found) <= 2 * sound


@pytest.mark.parametrize("signal", ["entropy", "kl_floor"])
@pytest.mark.parametrize("value", [5.0, 1e30])
def test_neither_a_rising_entropy_nor_a_rising_gap_raises_the_budget(signal, value):
    controller = autopilot()
    settled = scales(controller, 20, lambda _, rng: learning(controller, rng, 1e-4))[-1]
    later = scales(controller, 20, lambda _, rng: learning(controller, rng, 1e-4, **{signal: value}))
    assert 1 < settled < 10 and max(later) == settled


def test_steps_without_a_gradient_are_not_taken_for_steps_without_drift():
    """With a KL term such steps still report their tokens' KL, which is 0 as the weights have not moved."""
    controller = Controller("autopilot", knobs={}, fixed={"batch_groups": GROUPS, "max_staleness": 4}, quiet=True)
    by_lag = {0: (100, 1e-13), 2: (100, 1e-13)}
    empty = {"step_s": 1, "kl_by_lag": by_lag, "staleness": 2, "entropy": 1.0}
    assert set(scales(controller, 10, lambda *_: empty | {"rewards": [0.0] * GROUPS})) == {0.03}
    assert controller.step(**empty, rewards=[0.0, 0.5] * 8).learning_rate_scale <= 0.03


@pytest.mark.parametrize("policy", ["autopilot", "default"])
def test_what_was_added_to_the_jobs_rate_goes_when_the_task_is_solved(policy):
    warm = load_policy(policy).changed({"start.rate_scale": 20.0})
    controller = Controller(warm, knobs={}, fixed={"batch_groups": GROUPS}, quiet=True)
    hot = scales(controller, 12, lambda _, rng: learning(controller, rng, 1e-5, equal_groups=2))[-1]
    found = scales(controller, 12, lambda _, rng: learning(controller, rng, 1e-5, equal_groups=GROUPS))
    assert hot >= 20 and found[3] < hot / 2 and 1 <= found[-1] < 1.3


def test_beyond_the_jobs_rate_it_aims_at_an_ordinary_step_and_not_at_the_budget():
    policy = load_policy("autopilot").changed({"learning_rate.kl_budget": 1.0})
    controller = Controller(policy, knobs={}, fixed={"batch_groups": GROUPS}, quiet=True)
    scale = scales(controller, 40, lambda _, rng: learning(controller, rng, 1e-5))[-1]
    assert 0.4 < 1e-5 * scale**2 / policy.learning_rate.ordinary_kl <= 1


def test_a_warm_up_is_not_met_with_doublings():
    controller = autopilot()
    found = scales(controller, 30, lambda step, rng: learning(controller, rng, 1e-5, schedule_scale=(step + 1) / 40))
    assert max(found) == 1


@pytest.mark.parametrize(
    ("schedule", "cap"), [([0.1] * 5, 1 / 3), ([0.3, 0.2, 0.1], 1 / 3), ([0.1, 0.2, 0.3], 0.1)], ids=str
)
def test_a_rollback_cuts_the_rate_three_times_whatever_the_schedule(schedule, cap):
    controller = Controller(knobs={}, fixed={"batch_groups": GROUPS}, quiet=True)
    for scale in schedule:
        controller.step(step_s=1, schedule_scale=scale)
    assert after_collapse(controller._progress.controller).learning_rate_scale == pytest.approx(cap)


def test_the_rate_comes_back_with_the_batch_while_the_noise_is_only_a_bound():
    script = [{"step": 5, "batch_groups": 16}, {"step": 10, "batch_groups": 64}, {"step": 20, "batch_groups": 256}]
    policy = Policy.model_validate({"script": script, "batch_groups": {"mode": "pinned"}})
    controller = Controller(policy, knobs={"batch_groups": 64}, quiet=True)
    found = scales(controller, 30, lambda *_: {"step_s": 1, "noise_signal": 0.0, "noise_variance": 1.0})
    assert (min(found) < 0.7, found[19], found[-1]) == (True, 1, 1)


def test_the_highest_rate_binds_a_policy_a_warm_start_and_a_stored_state():
    free, limits = autopilot(), {"learning_rate": 1e-6, "max_learning_rate": 3e-6}
    scales(free, 30, lambda _, rng: learning(free, rng))
    (resumed := autopilot(**limits)).load_state_dict(free.state_dict())
    warm = load_policy("default").changed({"start.rate_scale": 50.0})
    for controller in (autopilot(**limits), resumed, Controller(warm, knobs={"batch_groups": GROUPS}, **limits)):
        found = scales(controller, 20, lambda _, rng, each=controller: learning(each, rng))
        assert 2.99e-6 < 1e-6 * max(found) <= 3e-6
    with pytest.raises(InputError, match="above max_learning_rate"):
        autopilot(learning_rate=1e-5, max_learning_rate=1e-6)


def test_a_larger_batch_takes_a_warm_start_no_further_than_its_run_supports():
    learned = {"model": "your loop", "slots": 1, "learning_rate": 1.0, "batch_groups": 8, "highest_rate": 2.5}
    sections = {"script": [{"step": 5, "batch_groups": 64}], "start": {"rate_scale": 2.0}, "learned": learned}
    controller = Controller(Policy.model_validate(sections), knobs={"batch_groups": 8}, quiet=True)
    assert max(scales(controller, 40, lambda *_: {"noise_signal": 1.0, "noise_variance": 60.0})) == 2.5


def test_a_rate_that_autopilot_found_isnt_multiplied_again_on_a_resume():
    first = autopilot(learning_rate=1e-6)
    found = 1e-6 * scales(first, 20, lambda _, rng: learning(first, rng))[-1]
    with pytest.raises(InputError, match="set it back to 1e-06"):
        autopilot(learning_rate=found).load_state_dict(first.state_dict())


def test_a_state_with_an_infinity_is_strict_json_and_comes_back_whole():
    controller = Controller(knobs={"batch_groups": GROUPS}, quiet=True)
    state = initial_state(Policy(), GROUPS, Knobs(1, GROUPS, 0, 1), load_profile("h100-qwen3-8b").costs())
    controller._progress = replace(controller._progress, controller=state)
    again = Controller(knobs={"batch_groups": GROUPS}, quiet=True)
    again.load_state_dict(json.loads(json.dumps(controller.state_dict(), allow_nan=False)))
    assert again._progress.controller.signals.costs.profile.reward_workers == float("inf")


def parabola(controller, steps, best, error=0.1, floor=0.0, seed=0, **more):
    """The scales of a run at lag 1 whose gain is a parabola in the rate. `error` is a share of its linear part."""
    rng, found = np.random.default_rng(seed), [controller.learning_rate_scale] * 2
    for _ in range(steps):
        scale = found[-2]  # stale tokens show the step before
        loss = 1e-3 * scale**2 / (2 * best)
        readings = {
            "kl_by_lag": {0: (100, floor), 1: (900, floor + 1e-5 * scale**2)},
            "rewards": rng.binomial(8, 0.4, GROUPS) / 8,
            "reward_gain": 1e-3 * scale * (1 + rng.normal(0, error)) - loss,
            "reward_gain_error": 1e-3 * scale * error,
            "drift_loss": 0.9 * loss / LASTING,
        }
        found.append(controller.step(step_s=1, staleness=1, entropy=1.0, **readings, **more).learning_rate_scale)
    return found


def lagging():
    return Controller("autopilot", knobs={}, fixed={"batch_groups": GROUPS, "max_staleness": 1}, quiet=True)


@pytest.mark.parametrize("best", [0.2, 3.0, 12.0])
def test_a_clear_gain_takes_the_rate_to_its_best_from_either_side_of_the_prior(best):
    found = parabola(lagging(), 80, best)
    assert found[-1] == pytest.approx(best, rel=0.35)
    assert all(after <= max(2 * before, 1) for before, after in pairwise(found))


def test_a_gain_that_is_too_faint_to_measure_leaves_the_prior_and_the_budget_binds_a_clear_one():
    rules = load_policy("autopilot").learning_rate
    runs = ([parabola(lagging(), 80, 1e4, error, seed=seed, **CLEAR)[30:] for seed in range(5)] for error in (100, 0.1))
    faint_kl, clear_kl = (1e-5 * np.median(scales) ** 2 for scales in runs)
    assert 0.4 * rules.ordinary_kl < faint_kl <= rules.ordinary_kl < clear_kl <= rules.kl_budget
    assert 1e-5 * parabola(lagging(), 60, 1e4)[-1] ** 2 <= rules.ordinary_kl  # the noise is not measured


def test_a_fall_that_the_budget_forces_is_not_put_down_to_a_gain_that_wants_more():
    controller = lagging()
    parabola(controller, 60, 1e4, **CLEAR)
    changes = (controller.step(step_s=1, staleness=1, entropy=0.1).rate_change for _ in range(10))
    change = next(filter(None, changes))
    assert change.after < change.before and "the budget is" in change.message and change.predicted_gain is None


@pytest.mark.parametrize(("batch", "best", "expected"), [(4, 10, 1), (4, 0.1, 0.5), (64, 10, 2), (64, 0.1, 1)])
def test_under_default_the_gain_only_chooses_between_the_jobs_rate_and_the_scaled_one(batch, best, expected):
    sections = {"script": [{"step": 2, "batch_groups": batch}], "batch_groups": {"mode": "pinned"}}
    options = {"knobs": {"batch_groups": GROUPS}, "fixed": {"max_staleness": 1}, "quiet": True}
    controller = Controller(Policy.model_validate(sections), **options)
    found = parabola(controller, 100, best, noise_signal=1.0, noise_variance=1e4)
    assert found[-1] == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("seed", range(8))
def test_an_unlucky_gain_never_takes_the_rate_to_where_rounding_hides_the_next_reading(seed):
    found = parabola(lagging(), 60, best=0.01, error=3, floor=3e-6, seed=seed)
    assert 1e-5 * min(found[10:]) ** 2 > 3e-6


def test_a_doubling_waits_for_a_reward_from_after_the_last_one():
    controller = autopilot()

    def signals(step, rng):
        return learning(controller, rng) | ({} if step % 16 == 0 else {"rewards": None})

    assert max(scales(controller, 16, signals)) == 1 < max(scales(controller, 40, signals))


def test_the_planner_wants_a_smaller_batch_while_the_gain_shows_that_noise_costs_nothing():
    batches = np.arange(1.0, 200)

    def best_batch(**measured):
        learning = Learning(200, start_batch_groups=16, rate_scale_bounds=(0.01, 100), **measured)
        return batches[np.argmax(learning.progress(batches, 0 * batches) / (10 + batches))]

    assert best_batch() == pytest.approx((200 * 10) ** 0.5, abs=1)
    assert best_batch(headroom=np.inf) <= best_batch(headroom=10) < 15


def test_rounding_that_passed_for_drift_at_the_opening_rate_doesnt_keep_the_rate_down():
    """As in bfloat16, where any change of the weights rounds them anew, so the first step's floor is too low."""
    controller = lagging()

    def signals(step, rng):
        by_lag = {0: (100, 1e-4 if step else 4e-5), 1: (900, 1.4e-4)} if step else {0: (1000, 4e-5)}
        if step == 1:
            del by_lag[0]
        return {"step_s": 1, "staleness": 1, "entropy": 1.0, "kl_by_lag": by_lag, "rewards": rng.random(GROUPS)}

    found = scales(controller, 30, signals)
    assert found[2] < 0.2 and found[10:] == [1] * 21


@pytest.mark.parametrize("seed", [3, 6, 8, 10])
def test_a_run_of_bad_luck_in_a_faint_gain_doesnt_halve_the_rate_again_and_again(seed):
    found = parabola(lagging(), 150, best=1e4, error=100, seed=seed, **CLEAR)[30:]
    assert min(found) > np.median(found) / 5
