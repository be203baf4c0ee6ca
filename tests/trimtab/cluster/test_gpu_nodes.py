"""What a slot checks on its node, as far as that can be tried without a GPU."""

import os
import threading
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from trainer.buckets import _joined_on, layouts_of, pack, part_sizes
from trainer.shards import rows_of
from trimtab.cluster.network import slow_network_warning
from trimtab.cluster.weights import staging
from trimtab.cluster.weights.broadcast import Channel
from trimtab.cluster.worker import node, sampler_role
from trimtab.cluster.worker.messages import Setup
from trimtab.config.job import load_job
from trimtab.errors import InputError


def test_a_model_that_another_slot_is_still_downloading_isnt_taken_for_whole(tmp_path, monkeypatch):
    for name in ("config.json", "a.safetensors", "b.safetensors"):
        (tmp_path / name).touch()
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "INFO", "HF_TOKEN": "secret", "OTHER_TOKEN": "private"})
    monkeypatch.setattr(node, "local_weights", lambda name, revision: f"{name} at {revision}")
    setup = node.as_on_this_node(Setup("0", Path(), Path(), "org/model", str(tmp_path), None, 1.0))
    assert dict(setup.environment) == {"NCCL_DEBUG": "INFO", "HF_TOKEN": "secret"}
    assert node._weights(setup, "here") == str(tmp_path)
    (tmp_path / "b.safetensors").unlink()
    assert node._weights(setup, "here") == f"org/model at {tmp_path.name}"


def test_a_gpu_in_use_is_refused_but_one_that_is_being_freed_is_waited_for(monkeypatch):
    free = iter([20e9, 79e9, 20e9])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (next(free), 80e9))
    sampler_role.wait_for_free_memory(0.8)
    monkeypatch.setattr(sampler_role, "RELEASE_S", 0)
    with pytest.raises(InputError, match=r"only 20\.0 of its 80\.0 GB free"):
        sampler_role.wait_for_free_memory(0.8)


def test_the_room_for_staging_is_the_lowest_limit_of_any_group_above_the_process(tmp_path, monkeypatch):
    (tmp_path / "slurm/job/step").mkdir(parents=True)
    (tmp_path / "slurm/job/step/memory.max").write_text("max\n")
    (tmp_path / "slurm/job/memory.max").write_text("4096\n")
    (tmp_path / "own").write_text("0::/slurm/job/step\n")
    monkeypatch.setattr(staging, "CGROUP_LIMITS", [tmp_path / "memory.max"])
    monkeypatch.setattr(staging, "OWN_CGROUPS", tmp_path / "own")
    assert staging.free_host_bytes() == 4096


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_weights_that_are_joined_in_place_are_whole_and_own_their_memory(ranks):
    weights = {"matrix": torch.randn(10, 4), "vector": torch.randn(2)}
    (layout,) = layouts_of(weights.items())
    parts = torch.empty(ranks, sum(part_sizes(layout, ranks)))
    for rank, part in enumerate(parts):
        pack(layout, {name: each[list(rows_of(len(each), rank, ranks))] for name, each in weights.items()}, ranks, part)
    for name, weight in _joined_on("cpu", layout, parts.unbind()):
        assert (torch.equal(weight, weights[name]), weight.untyped_storage().nbytes()) == (True, weight.nbytes)


def test_a_first_collective_that_blocks_for_ever_is_given_up():
    """That is what NCCL does if a member dies between the roll call and the first broadcast. gloo times out."""
    never = threading.Event()
    channel = Channel("cpu")
    channel._timeout = timedelta(seconds=0.1)
    with pytest.raises(RuntimeError, match="didn't connect in time"):
        channel._connected(SimpleNamespace(broadcast=lambda *_: never.wait()))


def test_a_network_at_tcps_speed_gets_a_warning_and_one_with_rdma_none(job):
    on_gpus = load_job(job, ["cluster.device=cuda", "train.micro_batch_tokens=9216"])
    assert "10 times as long" in slow_network_warning(on_gpus, 5e9)
    assert slow_network_warning(on_gpus, 40e9) is None
