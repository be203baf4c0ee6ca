"""What the terminal says of a run's end."""

from trimtab.cli import results

ENDED = {"status": "finished", "simulated": False, "steps": 40, "updates": 40, "wall_s": 9, "role_moves": 0}
ENDED |= {"groups": {"trained": 640}, "run_folder": "run", "warnings": [], "model": "run/model", "model_step": 40}


def test_a_collapse_is_named_with_the_step_that_was_saved():
    assert "(step" not in results.summary(ENDED)
    said = results.summary(ENDED | {"status": "failed", "collapsed": True, "model_step": 18})
    assert said.startswith("Collapsed after 40 steps") and "run/model (step 18)" in said


def test_scores_say_since_when_they_count_and_whether_they_are_partial():
    scores = {"reward_first": 0.1, "reward_last": 0.2, "eval_reward_first": 0.3, "eval_reward_last": 0.4}
    said = results.summary(ENDED | scores | {"scores_since_step": 20, "eval_partial": True})
    assert "0.100 -> 0.200, since step 20" in said and "0.300 -> 0.400, since step 20 (partial" in said


def test_the_summed_gain_says_how_many_steps_it_covers_and_a_missing_one_is_left_out():
    gain = {"reward_gain_sum": 0.5, "reward_gain_sum_error": 0.1, "reward_gain_steps": 31}
    assert "+0.500 (+0.304 to +0.696) over 31 of 40 steps" in results.summary(ENDED | gain)
    bridged = results.summary(ENDED | gain | {"reward_gain_bridged": 0.4})
    assert "+0.500 (+0.304 to +0.696): +0.100 over 31 of 40 steps, +0.400 by the reward" in bridged
    assert "gain" not in results.summary(ENDED | {"reward_gain_sum": None, "reward_gain_steps": 0})


def test_a_warning_is_not_said_to_have_ended_a_run_that_a_plateau_ended():
    said = results.summary(ENDED | {"alarm": "warning", "plateau": "stalled", "ended_by": "stalled"})
    assert "stalled, which ended the run" in said
