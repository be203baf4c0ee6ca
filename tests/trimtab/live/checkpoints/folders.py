"""Builds run folders with the real store, and a few bytes in place of the trainer's tensors."""

import asyncio
from dataclasses import replace

from controller.knobs import Knobs
from controller.state import State
from controller.watchdog.health import Health
from trimtab.live.checkpoints.progress import Progress


def progress_at(step, **health):
    return Progress({}, Knobs(1, 8, 1, 8), 2, State(8), step).with_health(Health(**health))


def write_checkpoint(store, progress, folder=None, healthy_step=None):
    async def begin_tensors(draft):
        (draft / "tensors").write_text(str(progress.step))
        return lambda: asyncio.sleep(0, 0)

    async def write():
        state = replace(progress, records=folder.mark() if folder else {})
        await (await store.begin(lambda: state, begin_tensors, healthy_step))()

    asyncio.run(write())
