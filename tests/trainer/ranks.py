"""Real trainer ranks in processes of their own, joined over gloo."""

import gc
import itertools
import resource
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from tests import warm
from trainer.checkpoint import write_index
from trainer.fused import KERNELS
from trainer.rank import TrainerRank
from trainer.saving import save_model

here = {}


def _join(config, rendezvous, rank, ranks, before):
    if rank >= before:
        here["rank"] = TrainerRank(config)
    here["rank"].join(rendezvous, rank, ranks, before)


def _leave():
    here["rank"].leave()


def _take_snapshot():
    here["snapshot"] = here["rank"].snapshot()
    here["rank"].before_change = here["snapshot"].detach


def _write_snapshot(folder):
    return here["snapshot"].write(folder)


def _call(method, *arguments):
    return getattr(here["rank"], method)(*arguments)


def _weights():
    return {name: weight.float().numpy().copy() for name, weight in here["rank"].full_weights()}


def first_moments():
    state = here["rank"].export().items()
    return {key.removeprefix("exp_avg/"): rows.numpy().copy() for key, rows in state if key.startswith("exp_avg/")}


def failed_kernels():
    return [kernel.function.__name__ for kernel in KERNELS if kernel.failed]


def _save(folder):
    weights = [(name, weight.clone()) for name, weight in here["rank"].full_weights(torch.float32)]
    if dist.get_rank() == 0:
        with mock.patch("trainer.saving.FILE_BYTES", 200_000):
            save_model(here["rank"].skeleton, weights, folder)


def step_with_little_memory(batch, spare_bytes):
    """On rank 0 alone. Returns the name of the error that each rank gets."""
    if dist.get_rank() == 0:
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + spare_bytes, -1))
    try:
        here["rank"].step(batch)
    except Exception as error:
        failure = type(error).__name__
    resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
    here["rank"].hand_on(dist.get_world_size())
    return failure


class Ranks:
    def __init__(self, scratch):
        context = warm.processes()
        # Like a worker, a rank freezes what it has imported. The collection at each role move would walk it all.
        self.processes = [ProcessPoolExecutor(1, context, initializer=gc.freeze) for _ in range(5)]
        self.files = (str(scratch / str(number)) for number in itertools.count())
        self.size = 0

    def start(self, config, size):
        self.all(_leave)
        self.config = config
        self.join(size, 0)

    def resize(self, size):
        self.all(_call, "hand_on", size)
        self.join(size, self.size)

    def take_snapshots(self):
        self.all(_take_snapshot)

    def write_snapshots(self, folder):
        return write_index(folder, self.all(_write_snapshot, folder))

    def step(self, batch):
        return self.all(_call, "step", batch)[0]

    def offload(self):
        self.all(_call, "offload")

    def save(self, folder):
        self.all(_save, folder)

    def call(self, method, *arguments):
        return self.all(_call, method, *arguments)[0]

    def weights(self):
        return self.all(_weights)[0]

    def all(self, function, *arguments):
        return [future.result(120) for future in [p.submit(function, *arguments) for p in self.processes[: self.size]]]

    def close(self):
        self.all(_leave)
        for process in self.processes:
            process.shutdown()

    def join(self, size, before):
        self.size, file = size, next(self.files)
        joins = [self.processes[rank].submit(_join, self.config, file, rank, size, before) for rank in range(size)]
        for join in joins:
            join.result(120)
