"""What models write that their templates don't, and what tools, environments and rewards then get."""

import asyncio
import json

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from trl.chat_template_utils import gemma4_template

from controller.policy import Policy
from sampler.engine import EngineConfig
from sampler.rollout import Rollout
from sampler.torch_engine import TorchEngine
from tests.trimtab.episodes.environments.families import save_model, tokenizer_of
from tests.trimtab.episodes.environments.rehearsing import job_with
from tests.trimtab.episodes.environments.test_every_template import TOOLS, Family
from trimtab.cluster.worker.cpu_slots import Pacer
from trimtab.cluster.worker.idle_cores import IdleCores
from trimtab.cluster.worker.sampler_role import SamplerRole
from trimtab.cluster.worker_configs import engine_config
from trimtab.data.reply_text import ReplyText
from trimtab.episodes.environments.replies import Call, ReplyParser
from trimtab.episodes.rewards.pool import RewardPool
from trimtab.episodes.runner import Offer
from trimtab.errors import InputError
from trimtab.live.group_store import StoredGroup
from trimtab.live.launch import checked_job
from trimtab.live.scoring import Scoring
from trimtab.preflight.preview import describe_data, score_responses

HI = Call("say", {"text": "hi"})
LLAMA_HI = '{"name": "say", "parameters": {"text": "hi"}}'
THOUGHT = "<|channel>thought\nPerhaps \\boxed{7}.<channel|>"
ROW = {"prompt": [{"role": "user", "content": "Which?"}], "answer": "7"}
TRAINS = '''
def trains(town: str) -> list:
    """List the trains to a town.

    Args:
        town: The town.
    """
    return ["08:10", "09:40"] if town == "Arlen" else []

TOOLS = [trains]

def as_in_trl(completions, **_):
    return [len(talk[-1]["content"]) for talk in completions]

def as_text(response, messages):
    return 10 * (messages[-1].keys() == {"role", "name", "content"} and messages[-1]["content"].startswith("["))

score = [as_in_trl, as_text]  # def score
'''


def parsed(name, reply):
    family = Family(name)
    family.start(Offer(TOOLS, False, False, False))
    parser = ReplyParser(family.chat, family.rules.response_template)
    return family, *parser.parse(family.encode(reply), family.rendered(), TOOLS)


def job_of(folder, name, code, *keys, rows=(ROW,), **model):
    save_model(folder / "model", name, **model)
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = "data.max_prompt_tokens=4000", *keys
    return job_with(folder, code, *keys, model=folder / "model", data=folder / "train.jsonl")


def scores(folder, job, *responses):
    (folder / "responses.jsonl").write_text("\n".join(json.dumps({"row": 0, "response": each}) for each in responses))
    result = score_responses(job, folder / "responses.jsonl", pytest.fail)
    assert not any(result["errors"])
    return result["scores"]


@pytest.mark.parametrize(
    ("name", "reply", "calls"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.say "
            '<|constrain|>json<|message|>{"text": "hi"}<|call|>',
            [HI],
        ),
        ("gptoss", ' to=functions.say<|channel|>commentary<|message|>{"text": "hi"}<|call|>', [HI]),
        ("gptoss", "<|channel|>final<|message|>Send it to=functions.say<|return|>", []),
        ("llama3_1", f"<|python_tag|>{LLAMA_HI}<|eom_id|>", [HI]),
        ("llama3_2", f'<|python_tag|>{{"type": "function", {LLAMA_HI[1:]}<|eom_id|>', [HI]),
        ("llama3_1", f"{LLAMA_HI}; {LLAMA_HI}<|eot_id|>", [HI, HI]),
        ("llama3_1", '{"name": "Ada", "age": 36}<|eot_id|>', []),
        ("qwen3_coder", "<tool_call><function=say><parameter=text>hi</parameter></function></tool_call>", [HI]),
        ("qwen3_6", "I could use <tool_call>.</think>No.<|im_end|>", []),
        ("lfm2_2_5_v4", "First, f(x) is even.<|im_end|>", []),
        ("lfm2_2_5_v4", '<|tool_call_start|>[say(text="hi")]<|tool_call_end|><|im_end|>', [HI]),
    ],
)
def test_a_familys_own_forms_of_call_are_read(name, reply, calls):
    assert parsed(name, reply)[2] == calls


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gptoss", "<|channel|>commentary<|message|>{}<|call|>"),
        ("llama3_1", '<|python_tag|>search.call(query="hi")<|eom_id|>'),
        ("qwen3_coder", '<tool_call>\n{"name": "say"}\n</tool_call><|im_end|>'),
        ("gemma4", "<|tool_call>say{}<tool_call|><|tool_response>"),
        ("lfm2_2_5_v4", "<|tool_call_start|>[say(text=open('x'))]<|tool_call_end|><|im_end|>"),
    ],
)
def test_a_call_that_cannot_be_read_never_passes_for_an_answer(name, reply):
    (call,) = parsed(name, reply)[2]
    assert "could not be read" in call.fault


def test_llamas_calls_are_answered_with_no_second_ending():
    family, *_ = parsed("llama3_1", "")
    results = [{"role": "tool", "name": "say", "content": text} for text in ("one", "two")]
    after = family.turns.after(family.encode(f"{LLAMA_HI}; {LLAMA_HI}<|eom_id|>"), results, {})
    text = family.tokenizer.decode(after.tokens)
    assert (text.startswith("<|start_header_id|>ipython"), "one" in text, "two" in text) == (True, True, True)


@pytest.mark.parametrize(
    ("name", "reply", "text"),
    [
        ("gemma4", "Hm.<channel|>left<turn|>", "Hm.</think>left"),  # the prompt has opened the thinking
        ("gptoss", "<|channel|>final<|message|>left<|end|>", "left"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>left<|return|>",
            "<think>Hm.</think>left",
        ),
        ("mistral_large_4", "[THINK]Hm.[/THINK]left<eos>", "<think>Hm.</think>left"),
    ],
)
def test_thinking_between_special_tokens_is_shown_in_think_tags(name, reply, text):
    tokenizer = tokenizer_of(name)
    assert ReplyText(tokenizer).decode(tokenizer.encode(reply)) == text


def test_a_response_template_gives_the_marks_of_another_family():
    tokenizer = tokenizer_of("smollm2")
    tokenizer.add_tokens(["<|muse|>", "<|speak|>"], special_tokens=True)
    tokenizer.response_template = {"fields": {"thinking": {"open": "<|muse|>", "close": "<|speak|>"}}}
    assert (
        ReplyText(tokenizer).decode(tokenizer.encode("<|muse|>Hm.<|speak|>left<|im_end|>")) == "<think>Hm.</think>left"
    )


def test_math_pays_for_nothing_inside_the_thinking(tmp_path):
    job = job_of(tmp_path, "gemma4", "", "data.chat_template_kwargs={enable_thinking=true}")
    responses = f"{THOUGHT}It is 9.<turn|>", "<|channel>thought\nSo far I have 7", f"{THOUGHT}\\boxed{{7}}<turn|>"
    assert scores(tmp_path, job, *responses) == [0, 0, 1]


def test_step_can_tell_the_thinking_from_the_move(tmp_path):
    code = """
class Env:
    def reset(self, row): pass
    def step(self, text): return "", float(text == "<think>Perhaps \\\\boxed{7}.</think>left"), True
"""
    assert scores(tmp_path, job_of(tmp_path, "gemma4", code), f"{THOUGHT}left<turn|>") == [1]


@pytest.mark.parametrize("environment", ["", "class Env:\n    def reset(self, **row): pass\n"])
def test_a_trl_reward_gets_the_thinking_apart_if_the_tokenizer_has_a_response_template(tmp_path, environment):
    message = {"role": "assistant", "reasoning_content": "Perhaps \\boxed{7}.", "content": "left"}
    code = f"{environment}def score(completions): return [each == [{message}] for each in completions]"
    job = job_of(tmp_path, "gemma4", code, response_template=gemma4_template)
    assert scores(tmp_path, job, f"{THOUGHT}left<turn|>") == [1]


def test_in_a_run_a_sampler_marks_the_thinking_and_a_trl_reward_gets_it_apart(tmp_path):
    code = """
def as_in_trl(completions): return [each[0]["content"].startswith("left") for each in completions]
def as_text(response): return 10 * response.startswith("<think>Perhaps \\\\boxed{7}.</think>left")
score = [as_in_trl, as_text]  # def score
"""
    job = job_of(tmp_path, "gemma4", code, response_template=gemma4_template)
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig.from_pretrained(job.model.name)).save_pretrained(job.model.name)
    checked = checked_job(job, Policy())
    tokenizer, prompts = checked.model.tokenizer, checked.train
    begun = tokenizer.encode(f"{THOUGHT}left.")
    engine = TorchEngine(EngineConfig(job.model.name, "cpu", "float32", 1.0, frozenset(), 999, 1))
    sampler = SamplerRole(engine, ReplyText(tokenizer), None, Pacer(None), IdleCores(1))
    rollout = Rollout(0, 0, prompts.tokenize(0), len(begun) + 1)
    for token in begun:  # the model adds one token, at random
        rollout.append(token, -1.0, 0)
    sampler.generate([rollout])
    while engine.busy:
        sampler.step()
    group = StoredGroup(0, 0, {}, finished=sampler.collect(0).finished)

    async def rewards():
        pool = RewardPool(job.reward.function, 1, 60)
        await pool.start()
        try:
            return (await Scoring(pool, prompts, job, pytest.fail).rewards(prompts, group)).rewards
        finally:
            await pool.stop()

    assert asyncio.run(rewards()) == [11]


def test_a_base_model_stops_at_the_templates_end_of_turn_and_a_tools_list_stays_one_for_trl(tmp_path):
    job = job_of(tmp_path, "qwen2_5_base", TRAINS)
    call = '<tool_call>\n{"name": "trains", "arguments": {"town": "%s"}}\n</tool_call><|im_end|>'
    assert scores(tmp_path, job, call % "Arlen", call % "Nowhere") == [12, 10]
    checked = checked_job(job, Policy())
    stops = checked.model.tokenizer.convert_ids_to_tokens(engine_config(checked, "", 0).stop_tokens)
    assert set(stops) == {"<eos>", "<|im_end|>"}


def test_a_tool_that_returns_an_error_about_its_thread_is_warned_of(tmp_path):
    code = TRAINS.replace('["08:10", "09:40"] if town == "Arlen" else []', '"signal only works in main thread"')
    checked = checked_job(job_of(tmp_path, "qwen3", code), Policy(), reward_rows=2)
    assert any("'trains' answered" in each and "may need the main thread" in each for each in checked.warnings)


@pytest.mark.parametrize("applies", ["true", "false"])
def test_the_text_from_reset_is_the_prompt_of_a_row_that_has_none(tmp_path, applies):
    code = """
class Env:
    def reset(self, row): return row["task_text"]
    def step(self, text): return "", 0.0, True

def score(prompts): return ["Name a rhyme." in str(each) for each in prompts]
"""
    key = f"data.apply_chat_template={applies}"
    result = describe_data(
        checked_job(job_of(tmp_path, "llama3", code, key, rows=[{"task_text": "Name a rhyme."}]), Policy())
    )
    templated = tokenizer_of("llama3").apply_chat_template(
        [{"role": "user", "content": "Name a rhyme."}], add_generation_prompt=True, tokenize=False
    )
    assert result["rendered_prompt"] == (templated if applies == "true" else "Name a rhyme.")
    assert result["trial_episode"]["reward"] == 1
    with pytest.raises(InputError, match=r"`reset` returned none; return one, or set data\.prompt_column"):
        describe_data(checked_job(job_of(tmp_path, "llama3", code, key, rows=[{"task_text": ""}]), Policy()))
