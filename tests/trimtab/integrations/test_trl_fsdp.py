"""`TrimtabCallback` on two FSDP ranks, against the same runs under DDP and with no callback."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from controller.policy import Policy
from tests.scenarios import PINNED
from tests.trimtab.commands import records
from tests.trimtab.integrations.trl_trainers import grpo

STEERED = PINNED | {"learning_rate": {"mode": "auto"}, "script": [{"step": 2, "batch_groups": 16}]}
SIZES = {"max_steps": 8, "per_device_train_batch_size": 4, "steps_per_generation": 2, "gradient_accumulation_steps": 4}


def on_rank(rank, folder, version):
    from benchmarks import fsdp_on_cpu
    from trimtab.integrations.trl import TrimtabCallback

    def gradient_norms(callbacks, **arguments):
        trainer = grpo(folder, callbacks, **SIZES, **arguments)
        trainer.train()
        assert trainer.is_fsdp_enabled == bool(arguments)
        return [row["grad_norm"] for row in trainer.state.log_history[:-1]]

    def steering(name, **options):
        return [TrimtabCallback(Policy.model_validate(STEERED), run_folder=folder / name, quiet=True, **options)]

    fsdp_on_cpu.join(rank, 2, folder / "rendezvous")
    gradient_norms(steering("ddp"))
    fsdp = fsdp_on_cpu.arguments(version)
    gradient_norms(steering("fsdp"), **fsdp)
    return gradient_norms([], **fsdp), gradient_norms(steering("advised", advise_only=True), **fsdp)


@pytest.mark.parametrize("version", [1, 2])
def test_it_steers_and_measures_as_under_ddp_and_its_probes_leave_no_stale_weight(tmp_path, version):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        (plain, advised), _ = pool.map(on_rank, range(2), [tmp_path] * 2, [version] * 2)
    assert advised == pytest.approx(plain, rel=1e-4)
    ddp, fsdp = (records(tmp_path / name / "steps.jsonl") for name in ("ddp", "fsdp"))
    assert [step["groups"] for step in fsdp] == [8, 8, 16, 16, 16]
    assert len({step["learning_rate"] for step in fsdp}) > 1
    for key in ("noise_variance", "learning_rate"):
        assert all(step[key] for step in fsdp)
        assert [step[key] for step in fsdp] == pytest.approx([step[key] for step in ddp], rel=0.02)
