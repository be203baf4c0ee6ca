"""What is trained on, when an agent on the real `openai` client does as such agents do."""

from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from tests.trainer.ranks import Ranks, first_moments
from tests.trimtab.episodes.agents.playing import LOOK, agent_job, given, play, played, sampled
from tests.trimtab.episodes.environments.rehearsing import EXAMPLE, job_with, rehearse
from trainer.batch import Batch
from trainer.config import LossConfig, StepConfig, TrainerConfig
from trainer.distance import first_responses

HABITS = """
import asyncio, json, random
from pathlib import Path
import httpx2
from openai import AsyncOpenAI
from with_openai import LOOK

class Twice(httpx2.AsyncHTTPTransport):
    '''The first answer to each call is lost on its way back.'''
    async def handle_async_request(self, request):
        response = await super().handle_async_request(request)
        if request.headers["x-stainless-retry-count"] == "0":
            await response.aclose()
            return httpx2.Response(503, headers={"retry-after-ms": "1"})
        return response

async def run(base_url, api_key, model, row):
    habit = Path(__file__).with_name("habit").read_text()
    http = httpx2.AsyncClient(transport=Twice()) if habit == "retries" else None
    client = AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http)

    async def ask(messages):
        tools = [{"type": "function", "function": LOOK}]
        return (await client.chat.completions.create(model=model, messages=messages, tools=tools)).choices[0].message

    messages = list(row["prompt"])
    for box in "bcd":
        replies = await asyncio.gather(*(ask(messages) for _ in range(2 if habit == "calls in parallel" else 1)))
        reply = replies[0].model_dump(include={"role", "content", "tool_calls"})
        for call in reply["tool_calls"] or ():
            call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), indent=3)
        seen = {"role": "tool", "tool_call_id": "1"} if reply["tool_calls"] else {"role": "user"}
        messages += [reply, seen | {"content": f"see {box}"}]
        if habit == "summarises":
            messages = [{"role": "user", "content": f"Find the digit from box {box}."}]
    return random.random()
"""
SEGMENTS = {"respaces": 1, "retries": 1, "summarises": 3, "calls in parallel": 4}
FIXED = "import random\nrandom.sample = lambda names, count: list(names[:count])\nrandom.randrange = lambda _: 7\n"


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """Gives a real trainer's result and gradient for some groups."""
    ranks = Ranks(tmp_path_factory.mktemp("rendezvous"))

    def take(groups, aggregation="tokens"):
        config = StepConfig(1.0, 256, loss=LossConfig(aggregation=aggregation), adam_betas=(0.0, 0.99))
        ranks.start(TrainerConfig(str(EXAMPLE / "model"), "cpu", "float32", config, max_grad_norm=1e9), 1)
        result = ranks.step(Batch(groups, 0, 1e-3))
        return result, np.concatenate([each.ravel() for each in ranks.all(first_moments)[0].values()])

    yield take
    ranks.close()


@pytest.fixture(scope="module")
def groups(tmp_path_factory):
    folder, reply = tmp_path_factory.mktemp("habits"), sampled()

    async def play_each(trial, dataset):
        found = {}
        for number, habit in enumerate(SEGMENTS):
            (folder / "habit").write_text(habit)
            found[habit] = await play(trial, dataset, reply, 3, number)
        return found

    return rehearse(
        agent_job(folder, HABITS, "environment.max_turn_tokens=40", "data.max_prompt_tokens=100"), play_each
    )


@pytest.mark.parametrize("habit", SEGMENTS)
def test_each_sampled_token_is_trained_once_and_the_trainer_agrees_with_the_sampler(groups, step, habit):
    group, turns = groups[habit]
    assert [len(sample.segments()) for sample in group.samples] == [SEGMENTS[habit]] * 3
    assert len(turns) == (18 if habit == "calls in parallel" else 9)
    trained = np.concatenate([sample.logprobs[sample.loss_mask] for sample in group.samples])
    assert sorted(trained) == sorted(each for turn in turns for each in turn.logprobs)
    assert step([group.samples])[0].logprob_gap < 1e-4


def test_the_distance_from_the_start_is_measured_on_segments(groups):
    group, turns = groups["summarises"]
    measured = [response.tokens.tolist() for response in first_responses(Batch([group.samples], 0, 1e-3))]
    assert measured
    assert all(tokens in [list(turn.context) for turn in turns] for tokens in measured)


def test_the_loss_weighs_episodes_however_many_segments_they_have(groups, step):
    samples = groups["summarises"][0].samples
    samples = [replace(sample, advantage=each) for sample, each in zip(samples, (1.0, -2.0, 0.5), strict=True)]
    model = AutoModelForCausalLM.from_pretrained(EXAMPLE / "model")
    for sample in samples:
        for segment in sample.segments():
            tokens = model.lm_head.weight.new_tensor(segment.tokens).long()
            logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
            own = logprobs[-len(segment.loss_mask) :][segment.loss_mask.copy()].sum()
            (-sample.advantage * own / sample.loss_mask.sum() / len(samples)).backward()
    expected = np.concatenate([each.grad.numpy().ravel() for each in model.parameters()])
    assert np.sort(step([samples], "sequences")[1]) == pytest.approx(np.sort(expected), abs=1e-5)


def test_given_the_same_replies_an_agents_gradient_is_that_of_the_episode_under_tools(tmp_path, step):
    scripts = [LOOK.format("a"), LOOK.format("b"), "7</turn>"], [LOOK.format("a"), "3</turn>"]
    with_tools = f"import sys\nsys.path.append({str(EXAMPLE)!r})\n{FIXED}"
    with_tools += "from boxes import Boxes as Env, found as score"
    as_agent, _ = played(agent_job(tmp_path, FIXED + "from with_openai import run"), given(*scripts), 2)
    as_tools, _ = played(job_with(tmp_path, with_tools, "reward.function=env.py:score"), given(*scripts), 2)
    assert [[each.reward for each in group.samples] for group in (as_agent, as_tools)] == [[1, 0]] * 2
    ours, theirs = (step([group.samples])[1] for group in (as_agent, as_tools))
    assert (ours.any(), np.array_equal(ours, theirs)) == (True, True)


def test_a_reply_keeps_the_thinking_that_the_agent_dropped(tmp_path):
    from tests.trimtab.episodes.environments.families import save_model  # it needs TRL, which vLLM's tests lack

    tokenizer = save_model(tmp_path / "model", "qwen3", ["<|im_end|>"])
    (tmp_path / "habit").write_text("respaces")
    call = '<think>\nHm.\n</think>\n\n<tool_call>\n{"name":"look","arguments":{"box":"a"}}\n</tool_call><|im_end|>'
    script = [call, "<think>\nSo.\n</think>\n\nSeven.<|im_end|>", call]
    job = agent_job(tmp_path, HABITS, "data.max_prompt_tokens=2000", model=tmp_path / "model")
    (sample,) = played(job, given(script))[0].samples
    response = sample.tokens[-len(sample.loss_mask) :]
    assert (sample.breaks, tokenizer.decode(response[sample.loss_mask])) == ((), "".join(script))
