"""Real runs that use a recipe's parts together: a mix, named rewards, a schedule, evaluation and export."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.trimtab.commands import records, settings, trimtab
from trimtab.config.shipped import write_example
from trimtab.errors import InputError
from trimtab.live.export import export

JOB = """
model = { name = "model", dtype = "float32" }
algorithm = { preset = "dapo", kl_coef = 0.01, advantage = "own.py:advantage" }
rollout = { engine = "torch", max_tokens = 64 }
start = { batch_groups = 4, max_staleness = 2 }
cluster = { device = "cpu", slots = 2 }

[data]
skip_equal_prompts = true
mix = [{ path = "train.jsonl", weight = 3 }, { path = "flat.csv", weight = 1, prompt_column = "sum" }]

[reward]
functions = { right = "own.py:right", length = "own.py:length" }
weights = { length = 0.0 }

[train]
steps = 8
learning_rate = 3e-4
warmup_steps = 2
schedule = "linear"
keep_model_every_steps = 3

[eval]
every_steps = 2
max_prompts = 6
samples = 4
sets = [{ path = "train.jsonl", name = "sums" }, { path = "flat.csv", prompt_column = "sum" }]
"""
OWN = """
from rewards import score

def right(response, answer, row):
    return {"score": 0.0 if row["sum"] else score(response, answer), "characters": len(response), "note": "text"}

def length(completions, log_metric, **_):
    log_metric("calls", 1)
    return [len(each) for each in completions]

def advantage(rewards, lengths):
    return [reward - sum(rewards) / len(rewards) for reward in rewards]
"""


def weights_in(folder):
    return torch.cat([each.flatten() for each in AutoModelForCausalLM.from_pretrained(folder).parameters()])


def skipped_turns(step):
    """How many the mean reward has counted, given that each earns 0."""
    return step["groups"] * (step["rewards"]["right"] / step["reward_mean"] - 1) if step["reward_mean"] else 0


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The second dataset has two prompts, on which the reward never varies. The run is resumed once."""
    write_example("quickstart", folder := tmp_path_factory.mktemp("recipe") / "job")
    rows = [list(row.values()) for row in records(folder / "train.jsonl")[:2]]
    (folder / "flat.csv").write_text("sum,answer\n" + "".join(f"{prompt},{answer}\n" for prompt, answer in rows))
    (folder / "job.toml").write_text(JOB)
    (folder / "own.py").write_text(OWN)
    arguments = "run", folder / "job.toml", f"--out={folder}/run", "--policy=static", "--json", "--resume"
    first = trimtab(*arguments, *settings(train__max_groups=30))
    assert first.status == 0, first.stderr
    second = trimtab(*arguments)
    assert second.status == 0, second.stderr
    return folder / "run", first.json, second.json, records(folder / "run/steps.jsonl")


def test_every_batch_has_its_size_in_groups_that_teach(run):
    _, first, _, steps = run
    whole = [step for step in steps if step["step"] != first["steps"]]
    assert all(step["groups"] - step["skipped_groups"] >= 4 for step in whole)
    assert sum(step["skipped_groups"] for step in steps) > 0


def test_each_reward_and_metric_is_logged_by_itself(run):
    for step in run[3]:
        rewards = step["rewards"]
        assert skipped_turns(step) == pytest.approx(round(skipped_turns(step))), "the other reward has no weight"
        assert (rewards["right/characters"], rewards["calls"]) == (pytest.approx(rewards["length"]), 1)
        assert (rewards.get("source/flat", 0), "right/note" in rewards) == (0, False)
    first, *_, last = (each["reference_kl"] for step in run[3] if "reference_kl" in (each := step["loss_metrics"]))
    assert first < 1e-6 < last


def test_the_rate_warms_up_and_then_falls_with_progress(run):
    _, first, _, steps = run
    rates = [step["learning_rate"] / 3e-4 for step in steps]
    assert rates[:2] == pytest.approx([0.5, 1])
    assert (rates[-1], first["steps"] < 7) == (pytest.approx(1 / 6), True)


def test_prompts_that_never_vary_are_skipped_and_a_resume_remembers_them(run):
    folder, first, second, steps = run
    position = json.loads((folder / "checkpoints/step-000008/run.json").read_text())["progress"]["position"]
    assert first["groups"]["passed_over"] <= second["groups"]["passed_over"] == position["passed_over"] > 0
    trained = sum(row >= 2000 for step in steps for row in step["prompt_ids"])
    owed = sum(row >= 2000 for row in position["owed"])
    assert trained + owed + position["passed_over"] == position["taken_by_part"][1], "only that dataset is skipped"
    assert 0 < round(sum(map(skipped_turns, steps))) <= position["passed_over"], "the mean reward counts them"
    flat = [groups for row, groups, useful, reward in position["records"] if row >= 2000 and useful == reward == 0]
    assert len(flat) == 2 and sum(flat) > 3


def test_an_evaluation_is_of_one_steps_weights_with_pass_at_k_for_each_set(run):
    evaluations = records(run[0] / "evals.jsonl")
    assert {0, 2, 4, 6, 8} <= {each["step"] for each in evaluations}
    for each in evaluations:
        sums, flat = each["sets"]["sums"], each["sets"]["flat"]
        assert (each["last_step"], sums["prompts"], flat["prompts"], flat["pass_at"]["4"]) == (each["step"], 6, 2, 0)
        assert sums["reward_mean"] == pytest.approx(sums["pass_at"]["1"]) == 2 * each["reward_mean"]
        assert sums["pass_at"]["1"] <= sums["pass_at"]["2"] <= sums["pass_at"]["4"]


def test_the_best_and_every_third_model_are_kept_and_exported(run, tmp_path):
    folder, first, summary, _ = run
    scores = {each["step"]: (each["reward_mean"], each["reward_error"]) for each in records(folder / "evals.jsonl")[1:]}
    best, (highest, error) = summary["best_step"], max(scores.values())
    assert scores[best][0] >= highest - error
    assert not error or all(reward < highest - error for step, (reward, _) in scores.items() if step > best)
    assert {3, 6, best} <= set(summary["kept_steps"]) <= {2, 3, 4, 6, 8, first["steps"]}
    exported = trimtab("export", folder, f"--out={tmp_path}/best", "--step=best", "--json").json
    assert exported["step"] == best
    assert AutoTokenizer.from_pretrained(exported["model"]).encode("1")
    third, last = (weights_in(export(folder, tmp_path / str(step), step, print)["model"]) for step in ("3", None))
    assert torch.equal(last, weights_in(folder / "model"))
    assert not torch.equal(third, last)
    for step, out, cause in (
        ("1", "new", "didn't keep step 1; it has"),
        ("top", "new", "or best"),
        ("3", "3", "exists"),
    ):
        with pytest.raises(InputError, match=cause):
            export(folder, tmp_path / out, step, print)


def test_a_run_goes_on_from_an_adapter_and_its_checkpoint_exports_merged(job, tmp_path):
    base = job.parent / "model"
    config = LoraConfig(r=4, lora_alpha=2, target_modules=["q_proj"], init_lora_weights=False, use_rslora=True)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "adapter")
    keys = settings(model__adapter=tmp_path / "adapter", cluster__slots=1, train__steps=2, train__learning_rate=1e-5)
    keys += settings(rollout__stop='["="]', eval__path="train.jsonl", eval__max_prompts=8, eval__temperature=0)
    ran = trimtab(
        "run", job, f"--out={tmp_path}/run", *keys, *settings(algorithm__loss="cispo", algorithm__kl_coef=0.1)
    )
    assert ran.status == 0, ran.stderr
    assert all("=" not in each["response"][:-1] for each in records(tmp_path / "run/samples.jsonl"))
    assert [each["last_step"] for each in records(tmp_path / "run/evals.jsonl")] == [0, 2]

    def merged(adapter):
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter).merge_and_unload()
        return torch.cat([each.flatten() for each in model.parameters()])

    trained = merged(tmp_path / "run/model")
    assert 0 < (trained - merged(tmp_path / "adapter")).abs().max() < 1e-3 < (trained - weights_in(base)).abs().max()
    assert torch.allclose(
        weights_in(export(tmp_path / "run", tmp_path / "a", None, print)["model"]), trained, atol=1e-6
    )
    for name in ("model", "models"):
        (tmp_path / "run" / name).rename(tmp_path / f"moved-{name}")
    assert torch.allclose(weights_in(export(tmp_path / "run", tmp_path / "b", "2", print)["model"]), trained, atol=1e-6)


@pytest.mark.parametrize("preset", ["grpo", "dapo", "dr_grpo", "gspo", "cispo", "rloo"])
def test_a_preset_learns_the_quickstart(job, tmp_path, preset):
    keys = settings(algorithm__preset=preset, cluster__slots=2, train__learning_rate=1e-4, train__target_reward=0.7)
    summary = trimtab("run", job, f"--out={tmp_path}/run", "--json", *keys).json
    assert summary["reward_last"] >= 0.7
