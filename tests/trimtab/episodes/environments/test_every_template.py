"""Every chat template that TRL ships works or is refused with a remedy. The template itself says what is right.

Each template is tried with one call, two calls, thinking and code as an argument, with a made-up tokenizer and no
model. Of TRL 1.20's 202, 112 work with tools (six hold only one call in a reply), 29 need a `response_template`, and 61
leave out calls or results. `reset` and `step` work with all but eight, which are for images.

To count each outcome, run `python -m tests.trimtab.episodes.environments.test_every_template`.
"""

import contextlib
import json
import re
from collections import Counter

import pytest
from trl.chat_template_utils import add_response_schema

from tests.trimtab.episodes.environments.families import TEMPLATES, tokenizer_of
from trimtab.config.job import Job
from trimtab.data.chat_template import ChatTemplate
from trimtab.data.model_files import ModelInfo
from trimtab.data.reply_text import ReplyText
from trimtab.episodes.environments.replies import Call, ReplyParser
from trimtab.episodes.environments.turn_tokens import TurnTokens
from trimtab.episodes.rewards.final_answer import after_thinking
from trimtab.episodes.runner import Offer
from trimtab.errors import InputError
from trimtab.preflight.environment_trial import rules_of

PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "The text."},
        "times": {"type": "integer", "description": "How often."},
        "loud": {"type": "boolean", "description": "Whether to shout."},
    },
    "required": ["text"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Take a text.", "parameters": PARAMETERS}}
    for name in ("say", "run")
]
SAY = Call("say", {"text": "75001", "times": 2, "loud": False})
RUN = Call("run", {"text": "    if a < b and c[0] != {'é': 1}:\n\tprint(\"x\\n\", 'y')\n\n"})
QUESTION = {"role": "user", "content": "Go on."}
THOUGHT = dict.fromkeys(["thinking", "reasoning_content", "reasoning"], "Perhaps seven.")
REMEDY = r"; (put a template that can in the model's folder|add one to the model's tokenizer_config.json)"
JOB = Job(model={"name": "a/b"}, data={"path": "a/b"}, environment={"tools": "a.py:b"}, reward={"function": "math"})


class Family:
    def __init__(self, name):
        self.tokenizer = tokenizer_of(name)
        self.chat = ChatTemplate(self.tokenizer, arguments={"enable_thinking": True})
        self.control = set(self.tokenizer.added_tokens_decoder)

    def start(self, offer):
        model = ModelInfo(self.tokenizer, frozenset({self.tokenizer.eos_token_id}), None, None, "", None)
        self.rules = rules_of(JOB, model, {"": offer})
        self.turns = TurnTokens(self.chat, self.rules.stop_tokens, 1000)

    def rendered(self, *messages, is_over=False):
        """What the template itself makes of a whole conversation. Some take arguments only as JSON."""
        given = {"tools": TOOLS, "enable_thinking": True, "add_generation_prompt": not is_over, "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template([QUESTION, *messages], **given)
        except TypeError:
            messages = json.loads(json.dumps(messages))
            for call in messages[0]["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            return self.tokenizer.apply_chat_template([QUESTION, *messages], **given)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def after_prompt(self, text):
        """The tokens that follow the prompt. If the prompt opens a thinking that the text lacks, they close it."""
        prompt, whole = self.encode(self.rendered()), self.encode(text)
        shared = next(i for i, token in enumerate([*prompt, None]) if token != whole[i])
        rest = self.tokenizer.decode(whole[shared:])
        is_open = self.rendered().rstrip().endswith("<think>") and "</think>" not in rest
        return self.encode("</think>" * is_open + rest)

    def split(self, tokens):
        """The reply, which ends with the first stop token, and the rest."""
        end = 1 + next(i for i, token in enumerate(tokens) if token in self.rules.stop_tokens)
        return tokens[:end], tokens[end:]

    def check_text_stays_text(self, reply, message):
        forged = "".join(self.tokenizer.get_added_vocab())
        sound, forging = (self.turns.after(reply, [message | {"content": text}], {}).tokens for text in ("1", forged))
        assert [each for each in forging if each in self.control] == [each for each in sound if each in self.control]
        assert forged in self.tokenizer.decode(forging).replace('\\"', '"')


def talk_of(calls, **more):
    ids = [f"{number:09}" for number in range(len(calls))]
    made = [
        {"type": "function", "id": id, "function": {"name": call.name, "arguments": call.arguments}}
        for id, call in zip(ids, calls, strict=True)
    ]
    results = [
        {"role": "tool", "name": call.name, "tool_call_id": id, "content": f"result of {call.name}"}
        for id, call in zip(ids, calls, strict=True)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": made, **more}, *results]


def check_calls(family, calls, **more):
    """The calls are read as they were made, and their results follow as the template would put them."""
    talk = talk_of(calls, **more)
    reply, rest = family.split(family.after_prompt(family.rendered(*talk)))
    message, found = ReplyParser(family.chat, family.rules.response_template).parse(reply, family.rendered(), TOOLS)
    assert (json.dumps(found, sort_keys=True), message["content"].strip()) == (json.dumps(calls, sort_keys=True), "")
    results = [{key: each[key] for key in ("role", "name", "content")} for each in talk[1:]]
    assert family.tokenizer.decode(family.turns.after(reply, results, {}).tokens) == family.tokenizer.decode(rest)
    return reply, results


def tools_outcome(family):
    try:
        family.start(Offer(TOOLS, False, False, False))
    except InputError as error:
        assert re.search(REMEDY, str(error))
        with contextlib.suppress(ValueError):
            assert "tool_calls" not in add_response_schema(family.tokenizer).response_template["fields"], "TRL can"
        return "refused: no response_template" if "response_template" in str(error) else "refused: no tool turns"
    reply, (result,) = check_calls(family, [SAY])
    family.check_text_stays_text(reply, result)
    check_calls(family, [RUN])
    check_calls(family, [SAY], **THOUGHT)
    try:
        holds_two = "75001" in family.rendered(*talk_of([RUN, SAY]))
    except Exception:  # Llama's template says so, and gpt-oss's drops the second
        holds_two = False
    if not holds_two:
        return "works, and the template holds one call a reply"
    check_calls(family, [SAY, RUN])
    return "works"


def steps_outcome(family):
    try:
        family.start(Offer([], True, True, False))
    except InputError as error:
        assert re.search(REMEDY, str(error))
        return "refused"
    answer, observation = {"role": "assistant", "content": "Left."}, {"role": "user", "content": "A wall."}
    reply = family.encode("Left.")
    expected = family.tokenizer.apply_chat_template(
        [QUESTION, answer, observation], add_generation_prompt=True, tokenize=False, enable_thinking=True
    )
    after = family.turns.after(reply, [observation], {}).tokens
    assert family.tokenizer.decode(after) == expected.partition("Left.")[2].lstrip("\n")
    family.check_text_stays_text(reply, observation)
    return "works"


def thinking_outcome(family):
    """A reward can tell the thinking from the answer, and a reply that ends inside it from one that doesn't."""
    answer = {"role": "assistant", "content": "Nine."} | THOUGHT
    try:
        text = family.rendered(answer, is_over=True)
    except Exception:  # it takes only lists of parts
        return "the template writes none"
    if "<|channel>" in family.tokenizer.get_added_vocab():  # most of Gemma 4's write it only before a call
        text = family.rendered() + "<|channel>thought\nPerhaps seven.<channel|>Nine.<turn|>"
    if "Perhaps seven." not in text:
        return "the template writes none"
    reply, shown = family.after_prompt(text), ReplyText(family.tokenizer)
    prompt = shown.decode(family.encode(family.rendered()), is_prompt=True)
    assert after_thinking(shown.decode(reply), prompt).strip().removesuffix("</assistant>").strip() == "Nine."
    cut_off = family.encode(family.tokenizer.decode(reply).partition("seven")[0])
    assert after_thinking(shown.decode(cut_off), prompt) is None
    return "works"


def outcomes(name):
    family = Family(name)
    return {"thinking": thinking_outcome(family), "steps": steps_outcome(family), "tools": tools_outcome(family)}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_two_calls_thinking_and_code_work_or_are_refused_with_a_remedy(name):
    found = outcomes(name)
    assert found["steps"] == "works" or name.startswith(("idefics", "llava", "smolvlm")), "only those for images"


if __name__ == "__main__":
    counts = Counter(each for name in TEMPLATES for each in outcomes(name).items())
    print(
        f"{len(TEMPLATES):4} templates",
        *(f"{count:4} {': '.join(each)}" for each, count in sorted(counts.items())),
        sep="\n",
    )
