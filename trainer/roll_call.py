"""Waits for the members of a process group. Forming a group can't be aborted, so all must be present first."""

import time
from collections.abc import Callable

from torch.distributed import Store

INTERVAL_S = 0.005


def roll_call(store: Store, rank: int, members: int, give_up: Callable[[], bool]) -> None:
    store.set(f"here-{rank}", "")
    while not store.check([f"here-{other}" for other in range(members)]):
        if give_up():
            raise RuntimeError("the process group was given up before all its members had come")
        time.sleep(INTERVAL_S)
