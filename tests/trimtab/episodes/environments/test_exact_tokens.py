"""With Qwen3's chat template, which strips earlier thinking, and with Llama 3.1's."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from sampler.engine import EngineConfig
from sampler.rollout import Rollout
from sampler.torch_engine import TorchEngine
from tests.trimtab.episodes.environments.rehearsing import episode, job_with, rehearse
from trainer.logprobs import token_logprobs

SPECIALS = {
    "qwen3": ["<|im_end|>", "<|im_start|>"],
    "llama3_1": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
}
CALLS = {
    "qwen3": '<think>\nLet me see.\n</think>\n\n<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call><|im_end|>',
    "llama3_1": '{{"name": "{}", "parameters": {}}}<|eot_id|>',
}
ROW = {"prompt": [{"role": "user", "content": "Count to nine."}], "start": 4}
COUNTER = '''
import json
from pathlib import Path

class Env:
    def reset(self, start, **_):
        self.count = start
        return f" You are at {start}."

    def add(self, amount: int) -> int:
        """Add to the count.

        Args:
            amount: How much.
        """
        self.count += amount
        return self.count

    def get_reward(self):
        return self.count / 9

async def invert(number: float) -> float:
    """Divide one by a number.

    Args:
        number: The divisor.
    """
    return 1 / number

TOOLS = [invert]

def score(completions, environments, **_):
    Path(__file__).with_name("seen.json").write_text(json.dumps(completions[0]))
    return [each.count for each in environments]
'''
ECHO = """
class Env:
    def reset(self, row):
        return "Go on."

    async def step(self, text):
        return f"You said {len(text)} characters.", 0.25, False
"""


@pytest.fixture(scope="module", params=SPECIALS)
def family(request, tmp_path_factory):
    """A random model with a tokenizer of bytes, and the real chat template."""
    folder, specials = tmp_path_factory.mktemp(request.param), SPECIALS[request.param]
    bytewise = Tokenizer(
        models.BPE({each: i for i, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bytewise.add_special_tokens([*specials, "<s>", "<pad>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token=specials[0], bos_token="<s>", pad_token="<pad>"
    )
    templates = Path(importlib.import_module("trl").__file__).with_name("chat_templates")
    tokenizer.chat_template = (templates / f"{request.param}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 8192, "initializer_range": 0.2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes, **ends)).save_pretrained(folder)
    (folder / "train.jsonl").write_text(json.dumps(ROW))
    return request.param, folder


def job_of(family, tmp_path, code, *keys):
    sizes = "rollout.max_tokens=2000", "data.max_prompt_tokens=4000"
    return job_with(tmp_path, code, *sizes, *keys, model=family[1], data=family[1] / "train.jsonl")


def built_by_trl(folder, code_file, replies):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    tokenizer, code, script = AutoTokenizer.from_pretrained(folder), {"__file__": str(code_file)}, iter(replies)
    exec(code_file.read_text(), code)

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return (
                [tokenizer.encode(reply, add_special_tokens=False) for reply in [next(script)] * len(prompt_ids)],
                None,
                None,
            )

    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2000}
    config = GRPOConfig(str(code_file.parent), **sizes, use_cpu=True, bf16=False, report_to="none")
    given = {"tools": code["TOOLS"], "environment_factory": code["Env"], "processing_class": tokenizer}
    trainer = Scripted(str(folder), code["score"], config, Dataset.from_list([ROW]), **given)
    trainer.model.train()
    built = trainer._generate_and_score_completions([json.loads(json.dumps(ROW)) for _ in range(2)])
    tokens = [built[key][0].tolist() for key in ("prompt_ids", "completion_ids", "tool_mask")]
    return *tokens, trainer._metrics["train"]["reward"][0]


@pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")
def test_given_the_same_replies_the_conversation_is_the_one_that_trl_builds(family, tmp_path):
    calls = [("add", '{"amount": 2}'), ("invert", '{"number": 0}'), ("add", '{"amount": 3}'), ("no_such_tool", "{}")]
    replies = [*(CALLS[family[0]].format(*call) for call in calls), f"Nine.{SPECIALS[family[0]][0]}"]
    *ours, answers, scores = rehearse(job_of(family, tmp_path, COUNTER), lambda *given: episode(*given, replies))
    our_messages = json.loads((tmp_path / "seen.json").read_text())
    *theirs, reward = built_by_trl(family[1], tmp_path / "env.py", replies)
    assert (len(answers), ours) == (5, theirs)
    assert our_messages == json.loads((tmp_path / "seen.json").read_text())
    assert (scores.rewards, scores.metrics) == ([reward], {"score": 9, "environment": 1})


def test_over_five_turns_the_sampler_and_the_trainer_agree_and_tokens_are_only_added(family, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(family[1])
    engine = TorchEngine(
        EngineConfig(str(family[1]), "cpu", "float32", 1.0, frozenset({tokenizer.eos_token_id}), 999, 4)
    )

    async def play(trial, dataset):
        async with trial.episode(dataset, 0) as (number, prompt):
            whole, prefilled = Rollout(0, 0, prompt, 999), 0
            while True:
                engine.submit(turn := Rollout(0, 0, whole.context, 6, is_turn=True, prefix_tag=whole.prefix_tag))
                while engine.busy:
                    prefilled += engine.step().prefill_tokens
                whole.add_turn(turn)
                if not (answer := await trial.runner.answer(number, 0, turn.tokens.tolist())).tokens:
                    return whole, prefilled, await trial.score_in_parts(dataset, 0, [""], None, "", number)
                whole.add_observation(answer.tokens)

    whole, prefilled, scores = rehearse(job_of(family, tmp_path, ECHO, "environment.max_turns=5"), play)
    mask = np.array(whole.loss_mask, bool)
    trainers = token_logprobs(LlamaForCausalLM.from_pretrained(family[1]), [np.array(whole.context)], [mask], 1.0)
    assert np.array(whole.logprobs)[mask] == pytest.approx(trainers.detach().numpy(), abs=1e-3)
    assert (scores.rewards, prefilled) == ([1.25], len(whole.prompt) + (~mask).sum() + 4)
    assert tokenizer.decode(np.array(whole.tokens)[~mask]).count("You said") == 4


def test_a_reply_keeps_its_thinking_and_is_followed_by_what_the_template_would_put_there(family, tmp_path):
    tokenizer, reply = AutoTokenizer.from_pretrained(family[1]), "<think>\nHm.\n</think>\n\nTwo"
    replies = [reply + tokenizer.eos_token, reply, "Three"]  # the second is cut off before its stop token
    prompt, tokens, *_ = rehearse(
        job_of(family, tmp_path, ECHO, "environment.max_turns=3"), lambda *given: episode(*given, replies)
    )
    turn = [
        {"role": "assistant", "content": "REPLY"},
        {"role": "user", "content": f"You said {len(reply)} characters."},
    ]
    talk = [{"role": "user", "content": "Count to nine.\n\nGo on."}, *turn, *turn]
    rendered = tokenizer.apply_chat_template(talk, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(prompt + tokens) == rendered.replace("REPLY", reply) + "Three"
