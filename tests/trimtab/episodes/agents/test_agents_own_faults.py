"""An agent that misbehaves fails its own group, and no other."""

import pytest

from tests.trimtab.episodes.agents.playing import agent_job, given, play
from tests.trimtab.episodes.environments.rehearsing import rehearse
from trimtab.config.user_code.errors import RewardError

AGENT = """
import json, os, time
from pathlib import Path
from urllib.request import Request, urlopen

def run(base_url, api_key):
    fault = Path(__file__).with_name("fault").read_text()
    if fault == "never calls":
        return 1
    for turn in range(100 if fault == "goes on" else 1):
        body = json.dumps({"messages": [{"role": "user", "content": str(turn)}]}).encode()
        urlopen(Request(base_url + "/chat/completions", body, {"authorization": "Bearer " + api_key})).close()
    if fault == "hangs":
        time.sleep(1000)
    if fault == "dies":
        os._exit(1)
    return 1 / 0 if fault == "raises" else {"returns text": "good", "returns None": None}.get(fault, 0.5)
"""
FAULTS = {
    "never calls": "without calling the model",
    "raises": "ZeroDivisionError",
    "returns text": "should return a finite number",
    "hangs": "neither called the model nor returned",
    "dies": "process",
}


def test_each_fault_is_named_and_the_next_group_is_played(tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "")

    async def main(trial, dataset):
        numbers = iter(range(100))

        async def rewards_if_it(fault):
            (tmp_path / "fault").write_text(fault)
            group, turns = await play(trial, dataset, given(["Hi"]), number=next(numbers))
            return [sample.reward for sample in group.samples], len(turns)

        assert await rewards_if_it("goes on") == ([0], 8)
        for fault, said in FAULTS.items():
            with pytest.raises(RewardError, match=said):
                await rewards_if_it(fault)
            assert await rewards_if_it("") == ([0.5], 1)

    rehearse(agent_job(tmp_path, AGENT, "environment.timeout_s=2"), main)
