import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import warm
from trainer.buckets import fingerprint, layouts_of, pack, part_sizes, pieces, unpack
from trimtab.cluster.weights.broadcast import Broadcast, Channel
from trimtab.cluster.weights.object_store import confirm


@pytest.mark.parametrize("shape", [(7,), (64, 64)])
def test_a_change_of_one_bit_is_noticed(shape):
    sent = torch.randn(shape).bfloat16()
    expected, loaded = {"w": fingerprint(sent)}, sent.clone()
    confirm([("w", loaded)], expected)
    loaded.view(-1).view(torch.int16)[3] ^= 1
    with pytest.raises(RuntimeError, match="differ from the trainer's"):
        confirm([("w", loaded)], expected)
    with pytest.raises(RuntimeError, match="holds no weight"):
        confirm([("other", sent)], expected)


@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=4), st.integers(1, 5))
def test_the_ranks_parts_give_the_weights_back_and_their_fingerprints_add_up(shapes, ranks):
    weights = {str(index): torch.randn(shape).bfloat16() for index, shape in enumerate(shapes)}
    (layout,) = layouts_of(weights.items())
    parts = torch.full((ranks, sum(part_sizes(layout, ranks))), 7, dtype=torch.bfloat16)
    for rank, part in enumerate(parts):
        each = {name: -(-len(weight) // ranks) for name, weight in weights.items()}
        pack(layout, {name: w[rank * each[name] : (rank + 1) * each[name]] for name, w in weights.items()}, ranks, part)
    for name, whole in unpack(layout, parts.unbind()):
        assert torch.equal(whole, weights[name])
        assert sum(fingerprint(dict(pieces(layout, part, ranks))[name]) for part in parts) % 2**64 == fingerprint(whole)


def take_part(file, rank, dies_at, results):
    channel, received = Channel("cpu"), []
    channel.open(Broadcast(file, rank, 3, True, 20))
    for bucket in range(40):
        if bucket == dies_at:
            os._exit(1)
        parts = torch.full((1, 2**20), float(bucket if rank == 0 else -1))
        if channel.broadcast(parts):
            received.append(bool((parts == bucket).all()))
    results.put(received)


def test_a_receiver_that_dies_in_mid_broadcast_hangs_nobody_and_corrupts_nothing(tmp_path):
    context = warm.processes()
    results = context.Queue()
    members = [
        context.Process(target=take_part, args=(str(tmp_path / "f"), r, 3 if r == 1 else None, results))
        for r in range(3)
    ]
    for member in members:
        member.start()
    for _ in range(2):
        received = results.get(timeout=60)
        assert 2 <= len(received) < 40
        assert all(received)
    for member in members:
        member.join()
