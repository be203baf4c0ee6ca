import asyncio
import subprocess
import sys
import time

import psutil
import pytest

from trimtab.config.user_code.errors import RewardError
from trimtab.data.dataset import Dataset
from trimtab.episodes.rewards.pool import RewardPool

DATASET = Dataset("", [{"q": "?", "a": "4", "weight": 3}], "q", "a")
REWARD = """
import os, time
from trainer import BONUS  # the user's own module

async def score(row, response):
    print("chatter")
    if response == "hang":
        time.sleep(100)
    if response == "die":
        os._exit(1)
    return None if response == "none" else float(response) * row["weight"] + BONUS
"""


@pytest.mark.parametrize(
    ("response", "cause"),
    [("hang", "no answer in 1 s"), ("die", "died"), ("nan", "finite"), ("none", "None"), ("x", "ValueError")],
)
def test_a_fault_fails_the_group_and_the_pool_goes_on(tmp_path, response, cause):
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "trainer.py").write_text("BONUS = 1")

    async def scenario():
        pool = RewardPool(f"{tmp_path}/reward.py:score", hosts=1, timeout_s=1)
        try:
            assert await pool.start() == ["response", "row"]
            with pytest.raises(RewardError, match=cause):
                await pool.score(DATASET, 0, ["1", response])
            assert await pool.score(DATASET, 0, ["1", "2"]) == [4, 7]
        finally:
            await pool.stop()

    asyncio.run(scenario())


def test_a_cancelled_call_leaves_no_reply_for_the_next_and_nothing_outlives_stop(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "trainer.py").write_text("BONUS = 1")
    before = set(psutil.Process().children()), psutil.Process().num_fds()

    async def scenario(log):
        pool = RewardPool(f"{tmp_path}/reward.py", hosts=1, timeout_s=600, log=log)
        await pool.start()
        for turns in range(1, 8):
            cancelled = asyncio.create_task(pool.score(DATASET, 0, ["100"]))
            for _ in range(turns):
                await asyncio.sleep(0)
            cancelled.cancel()
            assert await pool.score(DATASET, 0, ["1"]) == [4]
        stuck = [asyncio.create_task(pool.score(DATASET, 0, ["hang"])) for _ in range(3)]
        await asyncio.sleep(0.01)
        await pool.stop()
        assert [type(end) for end in await asyncio.gather(*stuck, return_exceptions=True)] == [RewardError] * 3

    with (tmp_path / "log").open("wb") as log:
        asyncio.run(scenario(log))
    assert "chatter" in (tmp_path / "log").read_text()
    assert set(psutil.Process().children()) <= before[0]
    assert psutil.Process().num_fds() <= before[1]


STUCK = """
import os, re, subprocess

def score(response):
    print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
    re.match("(a+)+b", "a" * 100)
"""
DRIVER = """
import asyncio, sys
from trimtab.data.dataset import Dataset
from trimtab.episodes.rewards.pool import RewardPool

async def main():
    pool = RewardPool(sys.argv[1], 1, 600, sys.stdout.buffer)
    await pool.start()
    await pool.score(Dataset("", [{"prompt": "?"}], None, None), 0, [""])

asyncio.run(main())
"""


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a reward that holds the GIL can't be told")
def test_a_reward_stuck_in_c_dies_with_a_killed_driver_and_so_do_its_children(tmp_path):
    (tmp_path / "reward.py").write_text(STUCK)
    with subprocess.Popen([sys.executable, "-c", DRIVER, tmp_path / "reward.py"], stdout=subprocess.PIPE) as driver:
        worker, child = map(int, driver.stdout.readline().split())
        driver.kill()
    deadline = time.monotonic() + 30
    while (left := [pid for pid in (worker, child) if alive(pid)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        psutil.Process(pid).kill()
    assert not left
