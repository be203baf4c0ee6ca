"""The parts of a recipe that need no run: its checks, schedules, advantages, pass@k, stop strings and mixes."""

import asyncio
import itertools
import json
from collections import Counter
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from controller.policy import Policy
from sampler.stop_strings import StopStrings
from trainer.advantages import ADVANTAGES
from trainer.batch import has_gradient
from trimtab.config.job import Train, load_job
from trimtab.data.dataset import Dataset
from trimtab.data.memory import ModelShape, Training, trainer_budget
from trimtab.data.mix import Mix
from trimtab.errors import InputError
from trimtab.live.checkpoints.kept_models import KeptModels
from trimtab.live.checkpoints.store import CheckpointStore
from trimtab.live.credit import Credit
from trimtab.live.final_model import ModelKeeper
from trimtab.live.group_store import GroupStore
from trimtab.live.launch import checked_job
from trimtab.live.pass_rates import SetResult, pass_at, summed_up
from trimtab.live.prompts.order import Position, PromptOrder
from trimtab.live.prompts.suspects import Suspects
from trimtab.live.schedule import schedule_scale
from trimtab.live.tasks import Tasks

MISTAKES = """
def scalar(inputs):
    return inputs.logprobs.sum()

def short(rewards):
    return rewards[1:]

def divides(rewards):
    return [reward / max(rewards) for reward in rewards]
"""


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("algorithm.preset=ppo", "algorithm.preset is 'ppo', but it should be 'trimtab', 'grpo'"),
        ("algorithm.clip_high=0.28", "clip_high has no effect, because loss is 'trust_region'; remove it"),
        ("algorithm.preset=gspo algorithm.ratio_against=trainer algorithm.clip_low=0.1", "makes every ratio 1"),
        ("algorithm.loss=ppo", "choose from trust_region, clip, cispo, or give FILE.py:FUNCTION"),
        ("algorithm.preset=dapo algorithm.overlong_tokens=65", "lower it to rollout.max_tokens (64)"),
        ("algorithm.loss=own.py:scalar", "a value for each of 5 tokens; got shape ()"),
        ("algorithm.loss=own.py:absent", "has no function 'absent'"),
        ("algorithm.advantage=own.py:short", "should return 8 finite numbers"),
        ("algorithm.advantage=own.py:divides", "ZeroDivisionError"),
        ("train.final_rate_share=0.1", "choose linear or cosine"),
        ("train.adam_betas=[0.9,1.0]", "train.adam_betas[2] is 1.0"),
        ("eval.path=train.jsonl eval.samples=4 eval.temperature=0", "they would all be the same"),
        ("eval.sets=[{path='a/x.csv'},{path='b/x.csv'}]", "both called 'x'; give each a name"),
        ("eval.sets=[{pth='x.csv'}]", "did you mean eval.sets.path?"),
        ("data.mix=[{path='train.jsonl'}]", "path and mix are both given"),
        ("reward.functions={a='math'}", "function and functions are both given"),
        ("reward.weights={scor=2.0}", "reward.weights has 'scor', but the rewards are named score"),
        ("model.adapter=model", "has no adapter_config.json"),
        ("rollout.stop=['']", "rollout.stop[1] is ''"),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(job, keys, cause):
    job.with_name("own.py").write_text(MISTAKES)
    with pytest.raises(InputError) as error:
        checked_job(load_job(job, keys.split()), Policy())
    assert cause in str(error.value)


@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_with_a_fixed_batch_a_schedule_is_that_of_transformers(kind):
    from transformers import get_scheduler

    theirs = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)], 1.0), 4, 20).lr_lambdas[0]
    ours = [schedule_scale(Train(steps=20, warmup_steps=4, schedule=kind), step, step / 20, None) for step in range(20)]
    assert ours == pytest.approx([0.25, 0.5, 0.75, 1, *map(theirs, range(4, 20))])


def test_advantages_are_those_of_their_recipes_and_exactly_zero_for_equal_rewards():
    rewards = torch.tensor([1.0, 0.0, 0.0, 0.5])
    assert ADVANTAGES["standardized"](rewards.tolist()) == pytest.approx((rewards - 0.375) / (rewards.std() + 1e-4))
    assert ADVANTAGES["leave_one_out"](rewards.tolist()) == pytest.approx(rewards - (1.5 - rewards) / 3)
    assert {each for advantage in ADVANTAGES.values() for each in advantage([0.1] * 3)} == {0}


@pytest.mark.parametrize(
    ("overlong", "advantages", "tokens"),
    [("penalize", [0.5, 0, -0.5], [4, 9, 10]), ("mask", [0, 0, 0], [4, 9, 0]), ("keep", [0, 0, 0], [4, 9, 10])],
)
def test_a_long_response_is_penalised_or_masked(job, overlong, advantages, tokens):
    (groups := GroupStore(3, 10)).add(0, 0, [1])
    for rollout, length in zip(rollouts := groups.place(0, 0), (4, 9, 10), strict=True):
        rollout.cut_off = length == 10
        for _ in range(length):
            rollout.append(2, -1.0, 0)
    credit = Credit(load_job(job, [f"algorithm.overlong={overlong}", "rollout.max_tokens=10"]), None)
    (group,) = groups.finish(rollouts)
    asyncio.run(credit.give(group, [1.0] * 3))
    found = [(each.reward, each.advantage, each.loss_mask.sum()) for each in group.samples]
    assert (found, has_gradient(group.samples)) == (
        list(zip([1] * 3, advantages, tokens, strict=True)),
        any(advantages),
    )


def test_pass_at_k_is_the_mean_over_all_draws_and_a_failure_is_no_zero():
    assert pass_at(3, 6, 2) == pytest.approx(fmean(map(any, itertools.combinations([1, 1, 0, 0, 0, 0], 3))))
    figures = summed_up({"": SetResult([[1, 0, 0], None, [0.9, 0, 0]])}, 3, 1.0)
    assert (figures["pass_at"], figures["failed"]) == (pytest.approx({"1": 1 / 6, "2": 1 / 3, "3": 0.5}), 1)
    assert summed_up({"a": SetResult([[1]]), "b": SetResult([None])}, 1, 1.0)["reward_mean"] is None


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [("</a>", [b"x>", b"</", b"a", b">\n"]), ("\n\n", [b"\n", b"x\n", b"\n"]), ("é", [b"e", b"\xc3", b"\xa9"])],
)
def test_a_stop_string_is_found_at_the_token_that_completes_it(stop, pieces):
    strings = StopStrings([stop], lambda tokens: b"".join(pieces[each] for each in tokens).decode(errors="replace"))
    reached = [strings.reached(range(count + 1)) for count in range(len(pieces))]
    assert reached == [False] * (len(pieces) - 1) + [True]


def test_a_mix_follows_its_weights_through_resumes_and_each_part_has_its_own_epochs():
    parts = {name: Dataset(name, [{"prompt": name}] * rows, None, None) for name, rows in (("a", 50), ("b", 3))}
    prompts = SimpleNamespace(dataset=Mix(parts), fitting=lambda row: [row], prepare=lambda rows: None)
    position, drawn = Position(), Counter()
    for _ in range(25):
        order = PromptOrder(prompts, 0, True, position, Suspects((), print), [1, 3])
        drawn.update(order.take()[0] for _ in range(8))
        position = order.position([])
    assert drawn == dict.fromkeys(range(50), 1) | dict.fromkeys(range(50, 53), 50)
    assert prompts.dataset.prompt(50) == "b"


def test_a_reward_that_names_one_sources_answer_column_gets_every_sources_answers():
    first = Dataset("a", [{"prompt": "?", "answer": "1", "tests": "x"}], None, None)
    mix = Mix({"a": first, "b": Dataset("b", [{"prompt": "?", "final": "2"}], None, "final")})
    assert (mix.row(0)["answer"], mix.row(1)["answer"], mix.row(1)["tests"]) == ("1", "2", None)


def test_skipping_revisits_every_prompt_even_if_all_are_equal():
    prompts = SimpleNamespace(dataset=Dataset("", [{"prompt": "?"}] * 4, None, None), fitting=lambda row: [row])
    order, drawn = PromptOrder(prompts, 0, True, Position(), Suspects((), print), skips_equal=True), Counter()
    stand_ins = []
    for _ in range(200):
        drawn[row := order.take()[0]] += 1
        stand_ins += order.note(row, True, row / 4)
    assert (len(drawn), min(drawn.values()) > 30, order.passed_over > 2000) == (4, True, True)
    assert (len(stand_ins), set(stand_ins)) == (order.passed_over, {0, 0.25, 0.5, 0.75})


def test_the_reference_costs_memory_only_without_lora():
    def extra(**keys):
        shape = ModelShape(28, 2048, 16, 8, 128, 6144, 151936)
        a, b = (sum(trainer_budget(shape, Training(4096, reference=kl, **keys), 4).values()) for kl in (True, False))
        return (a - b) / shape.parameters

    assert (extra(), extra(lora_rank=8)) == (pytest.approx(2 / 4), 0)


def test_the_best_model_before_a_checkpoint_outlasts_a_later_best_that_may_be_undone(tmp_path):
    kept, scores = KeptModels(tmp_path), {2: 0.3, 4: 0.5, 6: 0.6, 8: 0.7}
    lines = [json.dumps({"step": step, "last_step": step, "reward_mean": score}) for step, score in scores.items()]
    (tmp_path / "evals.jsonl").write_text("\n".join(lines))
    for step in scores:
        kept.path(step).mkdir(parents=True)
        kept.mark(kept.path(step), step, Train(keep_model_every_steps=6))
    kept.prune(checkpoint_steps=[5])
    assert kept.steps() == [4, 6, 8]
    kept.undo_after(5)
    assert (kept.steps(), len(list(tmp_path.glob("models/*.undone-1")))) == ([4], 2)


def test_a_resumes_first_step_is_kept_if_it_scores_best_between_two_intervals(job, tmp_path):
    async def save_model(folder, merge_lora, may_linger):
        folder.mkdir()
        return lambda: asyncio.sleep(0.05)

    async def keep():
        await keeper.keep_if_due(5, Tasks())
        assert keeper.figures()["kept_steps"] == [], "training goes on while the model is written"
        await keeper.finish_keeping()

    (run := tmp_path / "run").mkdir()
    (run / "evals.jsonl").write_text(json.dumps({"step": 5, "last_step": 5, "reward_mean": 0.5}) + "\n")
    writer = SimpleNamespace(save_model=save_model, save_pretrained=lambda folder: None)
    settings = load_job(job, ["eval.path=train.jsonl", "eval.every_steps=2"])
    keeper = ModelKeeper(settings, writer, writer, run, CheckpointStore(run, 2, print), print)
    keeper.undo_after(5)
    asyncio.run(keep())
    assert keeper.figures()["best_step"] == 5
