"""Turns prompts and observations into tokens. A conversation is never rendered again, only added to.

The tokens between two replies are found by rendering the new messages after a stand-in for the last reply, and keeping
what follows that reply's stop token. So it doesn't matter what the template would do to earlier turns.
"""

import contextlib
import secrets
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from trimtab.data.chat_template import REPLY_TAGS, ChatTemplate, is_blank
from trimtab.data.control_tokens import any_of
from trimtab.data.messages import Prompt
from trimtab.episodes.environments.replies import Message
from trimtab.episodes.environments.service import CUT
from trimtab.errors import InputError

REPLY = f"reply{secrets.token_hex(8)}"
TRIAL = "trimtab-observation"
SHOWN = ("role", "name", "content")
QUESTION = {"role": "user", "content": "?"}
STANDS_FOR = {"<|eom_id|>": "<|eot_id|>"}
"""Llama 3 ends a call with the first token, where its template writes the second."""
OTHER_TEMPLATE = "put a template that can in the model's folder, as chat_template.jinja"
REMEDIES = {"tool": f"{OTHER_TEMPLATE}, or read the model's calls in an environment's `step`", "user": OTHER_TEMPLATE}


class Piece(NamedTuple):
    tokens: list[int]
    text: str
    """It is escaped, so that an observation can't mislead the parser of the next reply."""


class TurnTokens:
    """What an environment says stays text. A control token in it is spelt out, so it can't end a turn or forge one."""

    def __init__(self, template: ChatTemplate, stop_tokens: Collection[int], most_observation_tokens: int) -> None:
        self.tokenizer = template.tokenizer
        self._template = template
        self._control = template.control
        self._most_tokens = most_observation_tokens
        self._stop = any_of(self.tokenizer.decode([each]) for each in stop_tokens)
        self._ending: dict[str, bool] = {}

    def opening(self, prompt: Prompt, arguments: Mapping[str, Any], observation: str | None, apart: bool) -> Piece:
        """The prompt, with the first observation at its end. In a chat, `apart` puts a blank line between them."""
        if is_blank(prompt) and not (observation or "").strip():
            raise InputError("the row has no prompt, and `reset` returned none; return one, or set data.prompt_column")
        if observation:
            if self._template.applies and self._template.is_templated(prompt):
                raise InputError("the prompt is templated already, so the first observation can't be added to it")
            prompt = self.extended(prompt, self._control.escaped(observation, but=REPLY_TAGS), apart)
        rendered = self._template.render(prompt, arguments, "the prompt")
        return Piece(self._template.encode([rendered])[0], rendered.escaped)

    def extended(self, prompt: Prompt, observation: str | None, apart: bool) -> Prompt:
        if not observation:
            return prompt
        if is_blank(prompt):
            return [{"role": "user", "content": observation}] if self._template.applies else observation
        gap = "\n\n" if apart and self._template.applies else ""
        if isinstance(prompt, str):
            return prompt + gap + observation
        if prompt[-1]["role"] == "assistant":
            raise InputError("the prompt ends with the assistant's turn, so the first observation can't be added to it")
        content = prompt[-1]["content"]
        text = gap + observation if content else observation
        added = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
        return [*prompt[:-1], prompt[-1] | {"content": added}]

    def after(self, reply: list[int], messages: list[Message], arguments: Mapping[str, Any]) -> Piece:
        """All that stands between this reply and the next. The messages are from tools, and then from the user."""
        messages = [{key: self._control.escaped(each[key]) for key in SHOWN if key in each} for each in messages]
        if not self._template.applies:
            return Piece(self._control.encode(messages[0]["content"]), messages[0]["content"])
        text = _after_the_reply(self._template, messages, arguments)
        stop = self._stop.search(text)
        if not stop or not self._ends_its_turns(messages[0]["role"], arguments):
            return Piece(self._control.encode(text), text)
        tokens = self._control.encode(text[stop.start() :])
        has_ended = tokens[0] == reply[-1] or STANDS_FOR.get(self.tokenizer.decode(reply[-1:])) == stop[0]
        return Piece(tokens[1:] if has_ended else tokens, text)  # a reply that was cut off gets its stop token

    def shortened(self, text: str) -> str:
        """Cut the middle out of a long observation. The end of a log is often the part that matters."""
        text = text.encode(errors="replace").decode()
        if len(text.encode()) < self._most_tokens:  # a token has at least one byte
            return text
        tokens = self._plain(text)
        if len(tokens) <= self._most_tokens:
            return text
        half = self._most_tokens // 2
        kept = max(1, half - len(self._plain(CUT)))
        return str(self.tokenizer.decode(tokens[:half]) + CUT + self.tokenizer.decode(tokens[-kept:]))

    def _ends_its_turns(self, role: str, arguments: Mapping[str, Any]) -> bool:
        """Whether the template puts a stop token between a reply and a message from this role."""
        if role not in self._ending:
            self._ending[role] = bool(self._stop.search(_before_a_message(self._template, role, arguments)))
        return self._ending[role]

    def _plain(self, text: str) -> list[int]:
        return self._control.encode(self._control.escaped(text))


def stop_tokens_of_turns(template: ChatTemplate, stop_tokens: frozenset[int], roles: Collection[str]) -> frozenset[int]:
    """Add the template's ends of turn, which a base model doesn't list. Refuse a template that can't carry the roles.

    Without them the model would go on past its call, and make up the result.
    """
    if not template.applies:
        return stop_tokens
    stops = {template.tokenizer.decode([each]) for each in stop_tokens}
    added = set[str]()
    for role in sorted(roles):
        try:
            _before_a_message(template, role, {})
        except InputError as error:
            raise InputError(f"{error}, so it can't carry this environment's turns; {REMEDIES[role]}") from None
    with contextlib.suppress(InputError):  # with tools alone, no message from the user has to follow a reply
        added |= _end_of_answer(template, stops)
    if "tool" in roles:
        added |= _end_of_call(template, stops | added)
    return stop_tokens | set(template.tokenizer.convert_tokens_to_ids(sorted(added)))


def _end_of_answer(template: ChatTemplate, stops: set[str]) -> set[str]:
    between = _before_a_message(template, "user", {})
    tokens = template.control.found_in(between)
    if not tokens or any_of(stops).search(between):
        return set()
    # The last turn comes first, because gpt-oss ends its earlier turns with the token that also ends its thinking.
    last = template.control.found_in(_end_of_talk(template, "user"))
    return {(last or tokens)[0]}


def _end_of_call(template: ChatTemplate, stops: set[str]) -> set[str]:
    between = _before_a_message(template, "tool", {})
    if any_of(stops).search(between):
        return set()
    special = [token for token in template.control.found_in(between) if token in template.control.special]
    if not special:
        raise InputError(
            "the model's chat template puts no special token between a tool call and its result, so nothing would end "
            f"the model's turn; {REMEDIES['tool']}"
        )
    last = _end_of_talk(template, "tool")
    closing = [token for token in special if token in last]
    return {max(closing, key=last.rindex) if closing else special[0]}


def _end_of_talk(template: ChatTemplate, role: str) -> str:
    """What follows a reply that a message from this role would answer, while there is no such message."""
    reply = _stand_in([_trial(role)])[0]
    return template.templated([QUESTION, reply], {}, "a reply", is_over=True).partition(REPLY)[2]


def _before_a_message(template: ChatTemplate, role: str, arguments: Mapping[str, Any]) -> str:
    between, found, _ = _after_the_reply(template, [_trial(role)], arguments).partition(TRIAL)
    if not found:
        raise InputError(f"the model's chat template leaves out messages from the {role}")
    return between


def _after_the_reply(template: ChatTemplate, messages: list[Message], arguments: Mapping[str, Any]) -> str:
    reply, *answers = _stand_in(messages)
    if len(reply.get("tool_calls", ())) > 1:
        with contextlib.suppress(InputError):
            return _after(template, [reply, *answers], arguments)
        reply["tool_calls"] = reply["tool_calls"][-1:]  # the template takes one call a reply, but the model made more
    return _after(template, [reply, *answers], arguments)


def _after(template: ChatTemplate, talk: list[Message], arguments: Mapping[str, Any]) -> str:
    _, found, rest = template.templated([QUESTION, *talk], arguments, "an observation").partition(REPLY)
    if not found:
        what = "tool calls" if "tool_calls" in talk[0] else "replies"
        raise InputError(f"the model's chat template leaves out {what}")
    return rest


def _stand_in(messages: list[Message]) -> list[Message]:
    """A reply that ends with `REPLY`, and then the messages. Templates find a result's tool by the id of its call."""
    if messages[0]["role"] != "tool":
        return [{"role": "assistant", "content": REPLY}, *messages]
    answers = [message | {"tool_call_id": f"call{number:05}"} for number, message in enumerate(messages)]
    results = [message for message in answers if message["role"] == "tool"]
    calls: list[Message] = [
        {"type": "function", "id": result["tool_call_id"], "function": {"name": result["name"], "arguments": {}}}
        for result in results
    ]
    calls[-1]["function"]["arguments"] = {"text": REPLY}
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *answers]


def _trial(role: str) -> Message:
    return {"role": role, "content": TRIAL} | ({"name": "trial"} if role == "tool" else {})
