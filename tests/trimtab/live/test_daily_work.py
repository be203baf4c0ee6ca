"""Runs the commands of docs/daily-work.md, and checks what they leave."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.trimtab.commands import ROOT, records, trimtab


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """The folder, each command's output, and the first run's files as it left them."""
    folder, said, first = tmp_path_factory.mktemp("daily"), [], None
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for line in "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/daily-work.md").read_text(), re.S)).splitlines():
        if not line.startswith("trimtab"):
            subprocess.run(line, shell=True, check=True, cwd=folder, env=os.environ | path)
            continue
        command = trimtab(*shlex.split(line)[1:], cwd=folder)
        assert command.status == 0, command.stderr
        said.append(command.stdout)
        first = first or contents(folder / "first")
    return folder, said, first


def test_every_rollout_is_kept_with_the_reward_that_its_step_recorded(done):
    for run in (done[0] / "first", done[0] / "second"):
        means = pd.read_parquet(run / "rollouts").groupby(["held_out", "step"]).reward.mean()
        for held_out, name in ((False, "steps"), (True, "evals")):
            recorded = {each["step"]: each["reward_mean"] for each in records(run / f"{name}.jsonl")}
            assert means[held_out].to_dict() == pytest.approx(recorded, abs=1e-4)


def test_eval_scores_the_given_model_and_trains_nothing(done):
    scored = done[0] / "scored"
    (score,), last = records(scored / "evals.jsonl"), records(done[0] / "first/evals.jsonl")[-1]
    assert (score["prompts"], len(pd.read_parquet(scored / "rollouts")), records(scored / "steps.jsonl")) == (
        200,
        800,
        [],
    )
    assert score["reward_mean"] == pytest.approx(last["reward_mean"], abs=5 * last["reward_error"])
    assert f"standard error of {score['reward_error']:.3f}" in done[1][3]
    assert str(done[0] / "first/model") in (scored / "job.toml").read_text()


def test_eval_puts_an_adapter_on_the_jobs_model(done):
    folder = done[0]
    base = AutoModelForCausalLM.from_pretrained(folder / "sums/model")
    ruinous = LoraConfig(r=4, lora_alpha=400, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(base, ruinous).save_pretrained(folder / "ruin")
    score = trimtab("eval", "first/job.toml", "--model=ruin", "--out=ruined", "--json", cwd=folder).json
    assert (score["prompts"], score["reward_mean"] < 0.05) == (200, True)


def test_a_fork_leaves_its_source_untouched_and_repeats_no_prompt(done):
    folder, said, first = done
    steps = records(folder / "second/steps.jsonl")
    rows = [row for step in steps for row in step["prompt_ids"]]
    assert contents(folder / "first") == first
    assert (len(steps), steps[:12], len(set(rows))) == (20, records(folder / "first/steps.jsonl"), len(rows))
    page = (folder / "compared.html").read_text()
    assert ("shares its first 12 steps" in page, "<code>train.learning_rate</code>" in page) == (True, True)
    assert ("Held-out reward by GPU-hours" in page, "ended highest" in said[-1]) == (True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--from-step=13"], "no whole checkpoint of step 13; it kept"), (["--set=train.seed=7"], "train.seed was 0")],
)
def test_a_refused_fork_leaves_nothing(done, options, message):
    command = trimtab("run", "first/job.toml", "--from=first", "--out=third", *options, cwd=done[0])
    assert (command.status, message in command.stderr, (done[0] / "third").exists()) == (2, True, False)


def test_a_fork_never_resumes_its_source(done):
    command = trimtab("run", "first/job.toml", "--from=first", "--resume", cwd=done[0])
    assert (command.status, "which is no fork of first" in command.stderr) == (2, True)


def test_runs_that_measure_otherwise_are_not_ranked(done):
    said = trimtab("report", "first", "scored", cwd=done[0]).stdout
    assert "aren't ranked, since they differ in eval.top_p" in said


def test_export_can_write_bfloat16(done):
    folder = done[0]
    assert trimtab("export", folder / "second", "--out", folder / "half", "--bfloat16").status == 0
    half, whole = (AutoModelForCausalLM.from_pretrained(folder / name) for name in ("half", "second/model"))
    assert json.loads((folder / "half/config.json").read_text())["dtype"] == "bfloat16"
    assert all(torch.equal(a, b.bfloat16()) for a, b in zip(half.parameters(), whole.parameters(), strict=True))
