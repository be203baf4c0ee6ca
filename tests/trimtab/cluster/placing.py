"""Fills slots of two GPUs on a joined cluster, and prints where each process landed: `placing.py JOB ADDRESS`.

Ray's GPUs are logical ones. So the real workers prepare their processes, but start no engine and no trainer.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import ray

from controller.policy import Policy
from trimtab import __version__
from trimtab.cluster import slot
from trimtab.cluster.ray_cluster import joined_cluster
from trimtab.cluster.slot_pool import SlotPool
from trimtab.cluster.worker.actor import Worker
from trimtab.cluster.worker.messages import Setup
from trimtab.cluster.worker.node import as_on_this_node
from trimtab.config.job import load_job
from trimtab.preflight.checks import preflight
from trimtab.preflight.machines import named_machine, slots_in_cluster


class Placed(Worker):
    device = None

    def start_engine(self, *_):
        return 1000

    def start_trainer(self, _, device):
        self.device = device

    def place(self):
        names = "CUDA_VISIBLE_DEVICES", "NCCL_DEBUG"
        return [ray.util.get_node_ip_address(), *map(os.environ.get, names), self.device]


def new_pool(job_file, address):
    keys = [f"cluster.address={address}", "cluster.gpus_per_slot=2", "cluster.gpu=H100", "rollout.engine=vllm"]
    job = load_job(job_file, [*keys, f"cluster.slots={slots_in_cluster(True, 2)}", "cluster.device=cuda"])
    checked = preflight(job, Policy(), named_machine)
    setup = as_on_this_node(Setup(__version__, job_file.parent, job_file, job.model.name, job.model.name, None, 60))
    return SlotPool(checked, setup, None, 0, print)


async def places(pool):
    await pool.fill()
    return [[await worker.place.remote() for worker in each.workers] for each in pool.active]


if __name__ == "__main__":
    slot.WORKER = ray.remote(Placed)
    with joined_cluster(sys.argv[2]):
        print(json.dumps(asyncio.run(places(new_pool(Path(sys.argv[1]), sys.argv[2])))))
