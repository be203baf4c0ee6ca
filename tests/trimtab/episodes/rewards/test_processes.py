"""Rewards that start processes of their own, and that import the files beside them."""

import asyncio
import os
import signal

import pytest

from trimtab.config.user_code.errors import RewardError
from trimtab.data.dataset import Dataset
from trimtab.episodes.rewards.pool import RewardPool

POOLED = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from helper import double

def length(text):
    return double(len(text))

def score(completions):
    context = multiprocessing.get_context("{method}")
    with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
        return list(executor.map(double, pool.map(length, completions)))
"""
FORKING = """
import os, sys

def score(response):
    if pid := os.fork():
        os.waitpid(pid, 0)
    elif response == "exit":
        sys.exit(0)
    return len(response)
"""


def score_groups(file, *groups):
    async def score_all():
        pool, dataset = RewardPool(str(file), 1, 60), Dataset("", [{"prompt": "?"}], None, None)
        try:
            await pool.start()
            return await asyncio.gather(*(pool.score(dataset, 0, group) for group in groups), return_exceptions=True)
        finally:
            await pool.stop()

    return asyncio.run(score_all())


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_reward_can_use_a_process_pool(tmp_path, method):
    (tmp_path / "my-reward.py").write_text(POOLED.format(method=method))
    (tmp_path / "helper.py").write_text("def double(number):\n    return 2 * number")
    assert score_groups(tmp_path / "my-reward.py", ["a", "bb"], ["ccc"]) == [[4, 8], [12]]


def test_a_fork_may_exit_but_one_that_returns_fails_its_group(tmp_path):
    (tmp_path / "reward.py").write_text(FORKING)
    before, failure, after = score_groups(tmp_path / "reward.py", ["exit"], ["return", "exit"], ["exit", "exit"])
    assert (before, type(failure), after) == ([4], RewardError, [4, 4])


def test_a_neighbour_hides_no_installed_package_and_is_reached_by_a_relative_import(tmp_path):
    (tmp_path / "tomlkit.py").write_text("OWN = 2")
    (tmp_path / "reward.py").write_text(
        "import tomlkit\nfrom .tomlkit import OWN\ndef score(response):\n    return OWN + hasattr(tomlkit, 'parse')"
    )
    assert score_groups(tmp_path / "reward.py", [""]) == [[3]]


INTERRUPTING = """
import _thread, os, threading, time

def score(response):
    try:
        threading.Timer(0.01, _thread.interrupt_main).start()
        for _ in range(1000):
            time.sleep(0.01)
        return 0
    except KeyboardInterrupt:
        return os.getpid()
"""


def test_a_reward_can_interrupt_itself_and_an_idle_host_outlives_a_sigint(tmp_path):
    (tmp_path / "reward.py").write_text(INTERRUPTING)

    async def main():
        pool, dataset = RewardPool(str(tmp_path / "reward.py"), 1, 60), Dataset("", [{"prompt": "?"}], None, None)
        try:
            await pool.start()
            (host,) = await pool.score(dataset, 0, [""])
            assert host > 0
            os.kill(int(host), signal.SIGINT)
            await asyncio.sleep(0.2)
            assert await pool.score(dataset, 0, [""]) == [host]
        finally:
            await pool.stop()

    asyncio.run(main())
