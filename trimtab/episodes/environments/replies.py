"""Splits a model's reply into thinking, text and tool calls, with the `response_template` of `transformers`."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from trimtab.data.chat_template import ChatTemplate
from trimtab.data.prompts import Prompts
from trimtab.data.reply_text import ReplyText, delimiter_of
from trimtab.episodes.environments.call_forms import PYTHON_CALLS, ResponseTemplate, corrected
from trimtab.episodes.environments.python_calls import python_calls

Message = dict[str, Any]
Schemas = list[dict[str, Any]]

CALL_ENDINGS = ("<|call|>", "<|eom_id|>", "<|observation|>", "<|tool_response>")
"""The stop tokens with which a model asks for a tool's result."""
CALL_OPENINGS = ("<tool_call>", "<|tool_call>", "<|python_tag|>", "<\uff5ctool▁call▁begin\uff5c>")
UNREADABLE = "The tool call could not be read"
PARSER_ERRORS = (ValueError, TypeError, RecursionError)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str | None = None
    """What is wrong with the call, if it can't be run."""


class ReplyParser:
    def __init__(self, chat: ChatTemplate, template: ResponseTemplate) -> None:
        self._chat = chat
        self._tokenizer = chat.tokenizer
        self._template = corrected(template)
        self._text = ReplyText(chat.tokenizer)
        field = self._template.get("fields", {}).get("tool_calls", {})
        self._opening = re.compile(delimiter_of(field, "open") or "(?!)", re.DOTALL)
        self._calls_are_python = field == PYTHON_CALLS

    def parse(self, tokens: Sequence[int], before: str, tools: Schemas) -> tuple[Message, list[Call]]:
        """`before` is the end of the prompt, which may have opened the thinking already."""
        text = self._tokenizer.decode(list(tokens))
        try:
            message, calls = self._parsed(text, before, tools)
        except PARSER_ERRORS:
            message = {"content": self._text.decode(tokens)}
            calls = self._parsed_apart(text, before, tools)
        content = str(message.get("content") or "")
        if not calls and (text.endswith(CALL_ENDINGS) or any(mark in content for mark in CALL_OPENINGS)):
            calls = [Call("unknown", {}, f"{UNREADABLE}: it is not in the form that the instructions give.")]
        message["content"] = self._without_ending(content, tokens)
        valid = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a, fault in calls if not fault]
        return {"role": "assistant"} | message | ({"tool_calls": valid} if valid else {}), calls

    def _without_ending(self, content: str, tokens: Sequence[int]) -> str:
        """A model may have more stop tokens than its `response_template` knows."""
        last = self._tokenizer.decode(list(tokens[-1:]))
        return content.removesuffix(last) if last in self._chat.control.special else content

    def _parsed(self, text: str, before: str, tools: Schemas) -> tuple[Message, list[Call]]:
        message = self._tokenizer.parse_response(text, self._template, prefix=before, tools=tools)
        found = message.pop("tool_calls", None) or []
        if self._calls_are_python:
            found = [call for block in found for call in python_calls(block, self._strings_have_escapes)]
        return message, list(map(_call_of, found if isinstance(found, list) else [found]))

    def _parsed_apart(self, text: str, before: str, tools: Schemas) -> list[Call]:
        """Parse each call by itself, so that a malformed one doesn't cost the others.

        The text before a call stays, with the other calls defused, as it tells whether this one is inside the thinking.
        """
        starts = [match.start() for match in self._opening.finditer(text)]
        calls = []
        for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
            try:
                calls += self._parsed(self._opening.sub("", text[:start]) + text[start:end], before, tools)[1]
            except PARSER_ERRORS as error:
                calls.append(Call("unknown", {}, f"{UNREADABLE}: {_cause(error)}"))
        return calls

    @cached_property
    def _strings_have_escapes(self) -> bool:
        """Whether the chat template, on which the model was trained, escapes a newline in an argument."""
        call = {"type": "function", "function": {"name": "trial", "arguments": {"text": "trimtab\nlines"}}}
        reply: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        talk = [{"role": "user", "content": "?"}, reply]
        return "trimtab\nlines" not in self._chat.templated(talk, {}, "a tool call", is_over=True)


def completions_of(
    prompts: Prompts, row: int, prompt: Sequence[int], replies: Iterable[Sequence[int]]
) -> list[list[Message]] | None:
    """The replies to a chat as TRL gives them to a reward, if the tokenizer has a `response_template` to parse them."""
    messages, arguments = prompts.dataset.template_input(row)
    parser = None if isinstance(messages, str) else _own_parser(prompts.template)
    if parser is None:
        return None
    before = prompts.template.tokenizer.decode(list(prompt))
    return [[parser.parse(reply, before, arguments.get("tools", []))[0]] for reply in replies]


@lru_cache(maxsize=4)
def _own_parser(chat: ChatTemplate) -> ReplyParser | None:
    template = getattr(chat.tokenizer, "response_template", None)
    return ReplyParser(chat, template) if template else None


def _call_of(found: Any) -> Call:
    function = found.get("function", found) if isinstance(found, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return Call("unknown", {}, "A tool call needs the tool's name.")
    name = function["name"]
    try:
        arguments = json.loads(json.dumps(function.get("arguments") or {}))  # as they will reach the tool's process
    except TypeError:
        return Call(name, {}, "A tool call's arguments must be values that JSON has.")
    if not isinstance(arguments, dict):
        return Call(name, {}, "A tool call's arguments must be names with their values.")
    return Call(name, arguments)


def _cause(error: BaseException) -> str:
    """The parser's own message repeats the whole call, which would only use up the episode's tokens."""
    return str(error.__cause__ or error).partition("\n")[0][:200]
