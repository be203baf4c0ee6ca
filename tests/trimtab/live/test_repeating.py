"""Two whole runs under `sync`, with one seed, are the same run."""

import pytest

from tests.trimtab.commands import records, settings, trimtab

SLOW_REWARD = """
import random, time

def score(response, answer):
    time.sleep(random.random() / 300)
    return float(response.endswith(f"#{answer}"))
"""


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.slow])])
def test_a_synchronous_run_repeats_exactly(job, engine):
    """Its batch is larger than the seats, groups are replaced, rewards come in any order, and it is evaluated."""
    (job.parent / "slow.py").write_text(SLOW_REWARD)
    overrides = settings(
        rollout__engine=engine,
        rollout__max_concurrency=16,
        reward__function="slow.py:score",
        reward__workers=2,
        algorithm__equal_rewards="replace",
        eval__path="train.jsonl",
        eval__max_prompts=40,
        eval__every_steps=2,
        start__batch_groups=7,
        start__concurrency=8,
        cluster__slots=2,
        cluster__cpu_share=1.0,
        train__steps=5,
        train__minibatches=2,
    )

    def outcome(out, cold):
        command = trimtab("run", job, "--policy=sync", f"--out={out}", *overrides, cold=cold)
        assert command.status == 0, command.stderr
        return (
            [(each["prompt_ids"], each["reward_mean"], each["grad_norm"]) for each in records(out / "steps.jsonl")],
            [(each["step"], each["reward_mean"]) for each in records(out / "evals.jsonl")],
            (out / "model/model.safetensors").read_bytes(),
        )

    steps, evals, weights = outcome(job.parent / "first", cold=True)  # two warm runs would share the seed of `hash`
    assert (len(steps), len(evals)) == (5, 4)
    assert all(grad_norm > 0 for *_, grad_norm in steps)
    assert outcome(job.parent / "second", cold=False) == (steps, evals, weights)
