"""The tasks in examples/proving."""

import json
import runpy
from pathlib import Path

import pytest

from trimtab.config.shipped import shipped_folder
from trimtab.simulation.scenario import load_scenario

PROVING = shipped_folder("examples") / "proving"
TASKS = ["distilgpt2", "growing", "skill", "smollm", "sparse", "turns"]


def prompts_in(path):
    return {json.loads(line)["prompt"] for line in Path(path).read_text().splitlines()}


@pytest.mark.parametrize("name", TASKS)
def test_a_task_loads_and_trains_on_no_held_out_prompt(name):
    job = load_scenario(PROVING / name / "scenario.toml", []).job()
    held_out = prompts_in(job.eval.path)
    assert held_out
    assert held_out.isdisjoint(prompts_in(job.data.path))


@pytest.mark.parametrize(
    ("name", "arguments", "reward"),
    [
        ("skill", {"response": "QCH", "answer": "QCH"}, 1),
        ("skill", {"response": "QAHH", "answer": "QCH"}, 0.5),
        ("skill", {"response": "", "answer": "QCH"}, 0),
        ("sparse", {"response": "ackp", "answer": "ackp"}, 1),
        ("sparse", {"response": "acpk", "answer": "ackp"}, 0),
        ("growing", {"prompt": "3t", "response": "wzc"}, 3 / 240),
        ("growing", {"prompt": "3t", "response": "wzcaad"}, 4 / 240),
        ("distilgpt2", {"response": " door cow lamp", "answer": "door cow lamp"}, 1),
        ("distilgpt2", {"response": " door door the", "answer": "door cow lamp"}, 0.4),
        ("smollm", {"response": " lamps.", "answer": "lamps"}, 1),
        ("smollm", {"response": " lamps,", "answer": "lamps"}, 0.5),
        ("smollm", {"response": " lampshade", "answer": "lamps"}, 0),
    ],
)
def test_rewards(name, arguments, reward):
    score = runpy.run_path(str(PROVING / name / "rewards.py"))["score"]
    assert score(**arguments) == pytest.approx(reward)


@pytest.mark.parametrize(
    ("guesses", "hints", "reward"),
    [
        (["9", "12", "11"], ["higher", "lower", "lower"], 1),
        (["10"], ["right"], 1),
        (["0", "", "27"], ["higher", "what", "lower"], 1 / 11),
    ],
)
def test_the_game_pays_for_what_the_guesses_ruled_out(guesses, hints, reward):
    game = runpy.run_path(str(PROVING / "turns" / "game.py"))["Game"]()
    game.reset({"low": 4, "high": 14, "secret": 10})
    *earlier, last = [game.step(guess) for guess in guesses]
    assert earlier == [(hint, 0, False) for hint in hints[:-1]]
    assert last == (hints[-1], reward, True)
