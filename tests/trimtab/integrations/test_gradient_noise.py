"""`GradientNoise` against gradients that are computed one group at a time."""

import re
import runpy
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests import warm
from tests.trimtab.commands import ROOT
from trimtab.integrations.torch import GradientNoise

GROUPS = 12


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))


def batch(seed, groups=GROUPS):
    return torch.randn(groups, 4, generator=torch.Generator().manual_seed(seed))


def loss(model, rows):
    return ((model(rows) - rows[:, :2] - 0.3) ** 2).mean()


def gradients(rows):
    model = network()
    each = (torch.autograd.grad(loss(model, row[None]), list(model.parameters())) for row in rows)
    return torch.stack([torch.cat([part.flatten() for part in parts]) for parts in each]).double()


def brute_force(rows, split):
    """Two independent halves agree only in the signal. What is left of their squared norms is the noise."""
    first, second = gradients(rows[:split]), gradients(rows[split:])
    signal = float(first.mean(0) @ second.mean(0))
    excess = sum(float(half.sum(0) @ half.sum(0)) - len(half) ** 2 * signal for half in (first, second))
    return {"noise_signal": signal, "noise_variance": excess / len(rows)}


def measure(model, micro_batches, optimizer=torch.optim.SGD, loss_scale=1.0):
    model.zero_grad()
    noise = GradientNoise(optimizer(model.parameters()))
    for rows in noise.over(micro_batches, GROUPS, loss_scale):
        (loss(model, rows) / len(micro_batches) * loss_scale).backward()
    return noise.signals


@pytest.mark.parametrize(("parts", "loss_scale"), [(2, 1), (3, 1), (12, 1), (4, 1024)])
def test_one_rank(parts, loss_scale):
    measured = measure(network(), batch(1).chunk(parts), loss_scale=loss_scale)
    assert measured == pytest.approx(brute_force(batch(1), GROUPS * (parts // 2) // parts), rel=1e-4)


def test_the_averages_are_the_true_signal_and_variance():
    truth, model = gradients(batch(0, 3000)), network()
    readings = [measure(model, batch(seed).chunk(2)) for seed in range(1, 400)]
    mean = {key: sum(each[key] for each in readings) / len(readings) for key in readings[0]}
    expected = {"noise_signal": float(truth.mean(0).square().sum()), "noise_variance": float(truth.var(0).sum())}
    assert mean == pytest.approx(expected, rel=0.15)


def test_with_adam_each_weight_counts_by_its_usual_size():
    model, rows = network(), batch(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0, betas=(0.9, 0.95))
    loss(model, batch(2)).backward()
    optimizer.step()
    usual = torch.cat([optimizer.state[weight]["exp_avg_sq"].flatten() for weight in model.parameters()])
    first, second = (gradients(half).sum(0) / GROUPS for half in rows.chunk(2))
    metric = 1 / (first**2 + second**2 + usual * 0.95 / 0.05)
    agreement = float(2 * (first * second) @ metric / ((first**2 + second**2) @ metric))
    measured = measure(model, rows.chunk(2), lambda _: optimizer)
    assert measured["noise_variance"] / measured["noise_signal"] == pytest.approx(6 * (1 / agreement - 1), rel=1e-3)


def test_it_changes_no_gradient_and_gives_nothing_where_it_cannot_measure():
    model, plain = network(), network()
    measure(model, batch(1).chunk(2))
    for rows in batch(1).chunk(2):
        (loss(plain, rows) / 2).backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True))
    assert measure(model, [batch(1)]) == {}
    assert measure(model, (batch(1) * torch.nan).chunk(2)) == {}


def on_rank(rank, file):
    """Each rank has every other group, so the first half of both ranks' micro-batches is the batch's first half."""
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    ddp, mine = DistributedDataParallel(network()), batch(1)[rank::2]
    results = {"ddp": measure(ddp, mine.chunk(2)), "by rank": measure(ddp, [batch(1).chunk(2)[rank]])}
    ddp.zero_grad()
    noise = GradientNoise(torch.optim.SGD(ddp.parameters()))
    for index, rows in enumerate(noise.over(mine.chunk(2), GROUPS)):
        ddp.require_backward_grad_sync = index == 1
        (loss(ddp, rows) / 2).backward()
    results |= {"no_sync": noise.signals, "fsdp": measure(fully_shard(network()), mine.chunk(2))}
    dist.destroy_process_group()
    return results


def test_two_ranks(tmp_path):
    with ProcessPoolExecutor(2, warm.processes()) as pool:
        results = list(pool.map(on_rank, range(2), [tmp_path / "rendezvous"] * 2))
    expected = pytest.approx(brute_force(batch(1), GROUPS // 2), rel=1e-4)
    assert results == [dict.fromkeys(("ddp", "by rank", "no_sync", "fsdp"), expected)] * 2


def test_the_example_learns_and_shrinks_its_batch(capsys):
    runpy.run_path(str(ROOT / "examples/own_loop.py"))["train"]("default")
    printed = capsys.readouterr()
    assert "The reward reached 0.8" in printed.out
    assert "batch_groups 32768 -> " in printed.err
    rise, gains = map(
        float, re.search(r"rose by (\S+), and the measured gains add up to (\S+)\.", printed.out).groups()
    )
    assert gains == pytest.approx(rise, rel=0.15)
