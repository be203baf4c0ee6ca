"""`TrimtabCallback` on real TRL trainers. Scripted moves make the batch sizes the same on every machine."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from controller.policy import Policy
from tests.scenarios import PINNED
from tests.trimtab.commands import free_port, records
from tests.trimtab.integrations.trl_trainers import grpo, train_async


def callback(*arguments, **options):
    from trimtab.integrations.trl import TrimtabCallback  # vLLM's environment collects this file too

    return TrimtabCallback(*arguments, quiet=True, **options)


def scripted(*moves):
    return Policy.model_validate(PINNED | {"script": list(moves)})


GROWS_AND_SHRINKS = scripted({"step": 2, "batch_groups": 12}, {"step": 5, "batch_groups": 6})


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.model.parameters(), other.model.parameters(), strict=True))


def test_advice_leaves_the_weights_identical(tmp_path):
    plain = trained(grpo(tmp_path, [], max_steps=8))
    advised = trained(
        grpo(tmp_path, [callback("autopilot", advise_only=True, run_folder=tmp_path / "run")], max_steps=8)
    )
    assert same_weights(plain, advised)
    assert not same_weights(plain, grpo(tmp_path, [], max_steps=8))
    assert "advise" in [each["guard"] for each in records(tmp_path / "run/decisions.jsonl")]


def test_a_changed_batch_trains_as_if_it_had_been_set_from_the_start(tmp_path):
    policy = Policy.model_validate(PINNED | {"start": {"batch_groups": 8}, "learning_rate": {"follow_batch": False}})
    steered = trained(grpo(tmp_path, [callback(policy)], max_steps=6))
    assert same_weights(steered, trained(grpo(tmp_path, [], max_steps=3, gradient_accumulation_steps=4)))


def test_a_last_step_that_the_budget_cuts_short_is_one_step_of_that_size(tmp_path):
    policy = Policy.model_validate(PINNED | {"start": {"batch_groups": 16}})
    steered = trained(grpo(tmp_path, [callback(policy, run_folder=tmp_path / "run")], max_steps=5))
    assert [step["groups"] for step in records(tmp_path / "run/steps.jsonl")] == [16, 4]
    assert (len(steered.prompts), steered.args.gradient_accumulation_steps) == (20, 2)


@pytest.mark.parametrize("length", [{"max_steps": 15}, {"num_train_epochs": 2, "rows": 30}])
def test_a_run_trains_on_the_same_prompts_whatever_its_batches(tmp_path, length):
    plain = trained(grpo(tmp_path, [], **length))
    steered = trained(grpo(tmp_path, [callback(GROWS_AND_SHRINKS, run_folder=tmp_path / "run")], **length))
    assert steered.prompts == plain.prompts
    steps = records(tmp_path / "run/steps.jsonl")
    assert {4, 12, 6} <= {step["groups"] for step in steps}
    assert sum(step["groups"] for step in steps) == len(plain.prompts)
    assert all(step["noise_variance"] for step in steps if step["groups"] > 2)
    assert steered.state.global_step == steered.state.max_steps  # or TRL would skip its last checkpoint
    assert steered.args.gradient_accumulation_steps == 2


@pytest.mark.parametrize("arguments", [{"bf16": True}, {"beta": 0.01}], ids=str)
def test_steps_whose_rewards_are_all_equal_dont_raise_the_rate(tmp_path, arguments):
    trainer = grpo(tmp_path, [callback("autopilot", run_folder=tmp_path / "run")], max_steps=7, **arguments)
    trainer.reward_funcs = [lambda prompts, **_: [float(len(prompt) % 2) for prompt in prompts]]
    steps = trained(trainer) and records(tmp_path / "run/steps.jsonl")
    assert {step["taught_groups"] for step in steps} == {0}
    assert [step["learning_rate"] / step["schedule_scale"] for step in steps] == pytest.approx([3e-6] * len(steps))


def test_the_rate_that_is_decided_is_the_rate_that_trl_uses_and_logs(tmp_path):
    steering = callback("autopilot", run_folder=tmp_path / "run")
    trainer = trained(grpo(tmp_path, [steering], max_steps=12, learning_rate=1e-7, lr_scheduler_type="constant"))
    rates = [step["learning_rate"] for step in records(tmp_path / "run/steps.jsonl")]
    assert [each["learning_rate"] for each in trainer.state.log_history[:-1]] == pytest.approx(rates)
    assert rates[0] < 1e-7 < rates[-1]


def test_trls_own_figures_reach_the_controller_and_its_alarm_reaches_trls_log(tmp_path):
    evaluation = {"held_out": 2, "eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    trainer = trained(grpo(tmp_path, [callback("static", run_folder=tmp_path / "run")], max_steps=3, **evaluation))
    steps = records(tmp_path / "run/steps.jsonl")
    logged = [each for each in trainer.state.log_history if "loss" in each]
    names = {"grad_norm": "grad_norm", "entropy": "entropy", "response_tokens_mean": "completions/mean_length"}
    for ours, theirs in names.items():
        assert [step[ours] for step in steps] == pytest.approx([each[theirs] for each in logged])
    scores = [(each["step"], each["eval_reward"]) for each in trainer.state.log_history if "eval_reward" in each]
    assert [(each["step"], each["reward_mean"]) for each in records(tmp_path / "run/evals.jsonl")] == scores
    assert [step for step, _ in scores] == [0, 2, 3]
    assert [each["trimtab/alarm"] for each in logged] == [0, 0, 0]
    assert {step["reward_gain"] for step in steps} == {None}


@pytest.mark.filterwarnings("ignore:Trimtab doesn't steer")
def test_the_gain_is_measured_only_on_groups_that_no_update_has_met(tmp_path):
    sizes = {"per_device_train_batch_size": 24, "steps_per_generation": 4, "gradient_accumulation_steps": 1}
    arguments = sizes | {"num_generations": 2, "max_steps": 6, "max_completion_length": 1}
    trainer = grpo(tmp_path, [callback(advise_only=True, run_folder=tmp_path / "run")], **arguments)
    met, expected, logprobs_of = set(), [], trainer._get_per_token_logps_and_entropies

    def compute_loss(model, inputs, **named):
        """With two rewards of 0 or 1, a leave-one-out advantage is the sign of TRL's."""
        tokens, mask = (torch.cat([inputs[f"prompt_{key}"], inputs[f"completion_{key}"]], 1) for key in ("ids", "mask"))
        with torch.no_grad():
            changes = (logprobs_of(model, tokens, mask, 1)[0] - inputs["old_per_token_logps"]).expm1()[:, 0]
        terms = inputs["advantages"].sign() * changes
        groups, lag = inputs["trimtab_rows"] // 2, trainer.state.global_step % 4
        gains = [float(terms[groups == each].mean()) for each in {*groups.tolist()} - met]
        expected.append(pytest.approx(np.mean(gains) / lag, rel=1e-3) if lag and len(gains) >= 8 else None)
        met.update(groups.tolist())
        return trainer._compute_loss(model, inputs)

    trainer.compute_loss = compute_loss
    trainer.train()
    assert [step["reward_gain"] for step in records(tmp_path / "run/steps.jsonl")] == expected
    assert [each is None for each in expected[:2] + expected[4:]] == [True, False, True, False]
    assert same_weights(trainer, trained(grpo(tmp_path, [], **arguments)))


def test_it_survives_trls_resume(tmp_path):
    def trainer():
        steering = callback(GROWS_AND_SHRINKS, run_folder=tmp_path / "run")
        return grpo(tmp_path, [steering], max_steps=15, save_strategy="steps", save_steps=4)

    whole, steps = trained(trainer()), records(tmp_path / "run/steps.jsonl")
    resumed = trained(trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    again = records(tmp_path / "run/steps.jsonl")
    assert [(each["step"], each["groups"]) for each in again] == [(each["step"], each["groups"]) for each in steps]
    assert resumed.prompts == whole.prompts[sum(each["groups"] for each in steps[:4]) :]
    assert again[4]["learning_rate"] == steps[4]["learning_rate"]
    advised = grpo(tmp_path, [callback(advise_only=True)], max_steps=5)
    with pytest.warns(UserWarning, match="resumes at another place"):
        trained(advised, resume_from_checkpoint=str(tmp_path / "checkpoint-4"))


def test_with_one_generation_a_step_some_steps_take_two_to_measure_the_noise(tmp_path):
    trained(grpo(tmp_path, [callback(run_folder=tmp_path / "run")], max_steps=7, steps_per_generation=2))
    steps = records(tmp_path / "run/steps.jsonl")
    assert [(step["groups"], step["noise_variance"] is None) for step in steps] == [
        *[(4, True)] * 4,
        (8, False),
        (4, True),
    ]


def test_rounding_in_bfloat16_is_not_taken_for_an_update(tmp_path):
    trained(
        grpo(tmp_path, [callback("static", run_folder=tmp_path / "run")], max_steps=1, learning_rate=1e-6, bf16=True)
    )
    kl, floor = records(tmp_path / "run/steps.jsonl")[0]["update_kl"]
    assert floor / 4 < kl < floor * 4


def test_it_says_what_it_cannot_steer(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="doesn't steer batch_groups, because a generation serves several steps"):
        assert trained(grpo(tmp_path, [callback()], max_steps=4, num_iterations=2)).state.global_step == 4
    monkeypatch.setattr("trimtab.integrations.trl_internals.version", lambda _: "0.24.0")
    with pytest.warns(UserWarning, match="steers nothing, because .* TRL 0.24.0"):
        unsteered = trained(grpo(tmp_path, [callback()], max_steps=2))
    assert same_weights(unsteered, trained(grpo(tmp_path, [], max_steps=2)))


@pytest.mark.parametrize(
    ("owner", "name", "warning"),
    [
        ("trl.GRPOTrainer", "_calculate_rewards", r"steers nothing, because trl \d\S+"),
        ("transformers.Trainer", "_run_epoch", r"doesn't steer batch_groups, because transformers \d\S+"),
    ],
)
def test_a_missing_private_name_is_a_warning_that_names_it(tmp_path, monkeypatch, owner, name, warning):
    monkeypatch.delattr(f"{owner}.{name}")
    steering = callback()
    trainer = grpo(tmp_path, [steering], max_steps=1)
    trainer.create_optimizer_and_scheduler(1)
    with pytest.warns(UserWarning, match=rf"{warning} has no GRPOTrainer\.{name}; install (trl|transformers)[=>]="):
        steering.on_train_begin()
    steering.on_train_end()


def on_rank(rank, port, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({"MASTER_ADDR": "127.0.0.1"} | {key: str(value) for key, value in place.items()})
    policy = scripted({"step": 2, "batch_groups": 16})
    trainer = trained(grpo(folder, [callback(policy, run_folder=folder / "run")], max_steps=8))
    return len(trainer.prompts), [float(weight.detach().sum()) for weight in trainer.model.parameters()]


@pytest.mark.slow
def test_two_ranks_follow_the_main_process(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        first, second = pool.map(on_rank, range(2), itertools.repeat(free_port()), itertools.repeat(tmp_path))
    steps = records(tmp_path / "run/steps.jsonl")
    assert first == second
    assert [step["groups"] for step in steps] == [8, 8, 16, 16, 16]
    assert all(step["noise_variance"] for step in steps)


def test_the_asynchronous_trainer_obeys_a_new_batch_and_a_new_limit(tmp_path):
    policy = scripted({"step": 3, "batch_groups": 4}, {"step": 6, "max_staleness": 5})
    train_async(tmp_path, [callback(policy, run_folder=tmp_path / "run")], max_steps=32)
    steps = records(tmp_path / "run/steps.jsonl")
    assert sum(step["groups"] for step in steps) == 64
    assert [step["groups"] for step in steps[:6]] == [2, 2, 2, 2, 4, 4]
    assert max(step["staleness_mean"] for step in steps[:6]) <= 2 < max(step["staleness_mean"] for step in steps) <= 5
    assert all(None not in (step["noise_variance"], step["reward_mean"]) for step in steps)
