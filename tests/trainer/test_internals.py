"""What the trainer says when the real torch or `transformers` has lost one of its private names."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import transformers

from tests.models import random_llama
from trainer import internals
from trainer.checkpoint import Snapshot
from trainer.config import TrainerConfig
from trainer.rank import TrainerRank
from trainer.tree_attention import use_trees_if_possible


def assert_refused(work, library, name):
    with pytest.raises(internals.UnsupportedVersion) as raised:
        work()
    message = str(raised.value)
    assert message.startswith(f"{library.__name__} {library.__version__} has no ")
    assert f".{name}, which the trainer needs; install {library.__name__}>=" in message


def test_a_rank_does_not_start_if_it_could_not_change_its_group(tiny_model, monkeypatch):
    monkeypatch.delattr("torch.distributed.tensor.debug._clear_sharding_prop_cache")
    assert_refused(
        lambda: TrainerRank(TrainerConfig(tiny_model, "cpu", "float32")), torch, "_clear_sharding_prop_cache"
    )


def test_only_a_rank_on_cuda_needs_to_abort_its_group(tiny_model, monkeypatch):
    monkeypatch.delattr("torch.distributed.distributed_c10d._abort_process_group")
    TrainerRank(TrainerConfig(tiny_model, "cpu", "float32")).abort()
    assert_refused(lambda: TrainerRank(TrainerConfig(tiny_model, "cuda", "float32")), torch, "_abort_process_group")


def test_a_missing_name_is_not_taken_for_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.delattr("torch.distributed.checkpoint.filesystem._StoragePrefix")
    snapshot = Snapshot({"weight/w": torch.ones(2)}, {"w": torch.Size([2])}, rank=0, ranks=1)
    assert_refused(lambda: snapshot.write(str(tmp_path)), torch, "_StoragePrefix")


def test_a_groups_time_out(monkeypatch):
    options = dist.ProcessGroupGloo._Options()  # it inherits the time-out from the same class as NCCL's options
    internals.set_group_timeout(options, timedelta(seconds=7))
    assert options._timeout == timedelta(seconds=7)
    monkeypatch.delattr(next(each for each in type(options).__mro__ if "_timeout" in vars(each)), "_timeout")
    assert_refused(lambda: internals.set_group_timeout(options, timedelta(seconds=7)), torch, "_timeout")


def test_a_models_attention_and_blocks(monkeypatch):
    model = random_llama(seed=0)
    monkeypatch.delattr(transformers.PreTrainedConfig, "_attn_implementation")
    assert_refused(lambda: use_trees_if_possible(model), transformers, "_attn_implementation")
    for owner in (model, *type(model).__mro__):
        if "_no_split_modules" in vars(owner):
            monkeypatch.delattr(owner, "_no_split_modules")
    assert_refused(lambda: internals.block_class_names(model), transformers, "_no_split_modules")
