"""No process that the user's code starts outlives its host, however that ends."""

import contextlib
import subprocess
import sys

import psutil
import pytest

from trimtab.episodes.hosts.keeper import HOST_MODULE

CODE = """
import os, subprocess

def escape():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True, env={}).pid
    orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True)
    print(child, int(orphan))
    return 1

def score(response):
    return escape()
"""
SUPERVISOR = """
import asyncio, sys
from trimtab.episodes.environments.service import EnvironmentService, EnvironmentSettings
from trimtab.episodes.rewards.service import RewardService, RewardSettings
from trimtab.episodes.rewards.reward_set import RewardSet
from trimtab.episodes.hosts.supervisor import HostProcess

async def main(file, kind):
    if kind == "tool":
        settings = EnvironmentSettings(f"{file}:escape", None, 60, RewardSet({}, {}), 60, 100)
        host = HostProcess(settings, sys.stdout.buffer)
        await host.call(EnvironmentService.open, 0, {}, 1)
        await host.call(EnvironmentService.use_tools, 0, 0, [{"name": "escape", "arguments": {}}])
    else:
        host = HostProcess(RewardSettings(RewardSet({"": file}, {}), 60), sys.stdout.buffer)
        request = dict(source="", prompt="", answer=None, row={}, responses=[""], response_ids=[], progress={})
        await host.call(RewardService.score, request)
    if await asyncio.to_thread(sys.stdin.readline):
        await host.stop()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("kind", "killed"),
    [("tool", "nothing"), ("reward", "nothing"), ("tool", "supervisor"), ("reward", "host"), ("tool", "as Ray does")],
)
def test_a_child_in_a_session_of_its_own_and_an_orphan_end_with_the_host(tmp_path, kind, killed):
    (tmp_path / "mine.py").write_text(CODE)
    command = [sys.executable, "-c", SUPERVISOR, tmp_path / "mine.py", kind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as started:
        escaped = [psutil.Process(int(pid)) for pid in started.stdout.readline().split()]
        supervisor = psutil.Process(started.pid)
        victims = {
            "nothing": [],
            "supervisor": [supervisor],
            "host": [each for each in supervisor.children(recursive=True) if HOST_MODULE in each.cmdline()],
            "as Ray does": [*supervisor.children(), supervisor],
        }
        for victim in victims[killed]:
            victim.kill()
        if killed == "nothing":
            print("stop", file=started.stdin, flush=True)
        left = psutil.wait_procs(escaped, timeout=30)[1]
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert (len(escaped), left) == (2, [])
