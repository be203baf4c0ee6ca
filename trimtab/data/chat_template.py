"""Turns a prompt into the text that the model sees, and that text into tokens.

What a row gives to the template stays text, so it can't end a turn or forge one. A prompt that is templated already,
or that gets no template, is the model's whole input, and its special tokens count.
"""

import contextlib
import inspect
import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from trimtab.data.control_tokens import BREAK, ControlTokens, unescaped
from trimtab.data.messages import Prompt
from trimtab.errors import InputError

PLACEHOLDER = "trimtab-placeholder"
SHORTEST_CLOSING = 6
"""A template that ends the user's turn with less text than this can't be recognised by it."""
THINKING_TAGS = ("<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<|think|>")
REPLY_TAGS = (*THINKING_TAGS, "<tool_call>", "</tool_call>")
"""Prompts name these tags to ask for a form of reply. They delimit no turn, so in a prompt they stay tokens."""


class Rendered(NamedTuple):
    escaped: str
    """The text, in which the control tokens that must stay text are escaped."""
    has_special_tokens: bool
    """If it hasn't, the tokenizer adds its usual ones, such as the start token."""

    @property
    def text(self) -> str:
        return unescaped(self.escaped)


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        system_prompt: str | None = None,
        apply: Literal["auto"] | bool = "auto",
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        if apply is True and not tokenizer.chat_template:
            raise InputError("data.apply_chat_template is true, but the model has no chat template")
        self.tokenizer = tokenizer
        self.applies = bool(apply and tokenizer.chat_template)
        self.control = ControlTokens(tokenizer)
        self._system = system_prompt
        self._apply = apply
        self._arguments = dict(arguments or {})
        self._options = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
        self._openings: tuple[str, ...] = ()
        self._start = self._closing = ""
        self._after_bare_start: list[str] | None = None
        """If the template puts no token before a system prompt, the control tokens that then open the user's turn."""
        if self.applies and apply == "auto":
            with contextlib.suppress(InputError):  # a real prompt will be refused too, with a better message
                self._learn_marks()

    def is_templated(self, prompt: Prompt) -> bool:
        """Says whether text, or a lone message from the user, has the template's marks where the template puts them.

        Text that only mentions one of them, or quotes a conversation further on, doesn't count.
        """
        text = _lone_text(prompt)
        if text is None:
            return False
        opens = text.lstrip().startswith(self._openings)
        closes = bool(self._closing and self._closing in text)
        if not isinstance(prompt, str):
            return opens and closes
        if opens:
            return closes or not self._closing or len(self.control.found_in(text)) > 1
        marks = self._after_bare_start
        return closes and marks is not None and self.control.found_in(text)[: len(marks)] == marks

    def render(self, prompt: Prompt, arguments: Mapping[str, Any], what: str) -> Rendered:
        """`arguments` are the row's own, which override the job's. `what` names the row in an error.

        Text that is templated already gets the start token, if the template has one and the text lacks it.
        """
        if self.applies and not self.is_templated(prompt):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return Rendered(self.templated(messages, arguments, what), True)
        if self.applies:
            text = _lone_text(prompt) or ""
            return Rendered(text if text.lstrip().startswith(self._start) else self._start + text, True)
        if is_blank(prompt):
            prompt = ""
        if not isinstance(prompt, str):
            cause = "the model has no chat template" if self._apply else "data.apply_chat_template is false"
            raise InputError(f"{what} holds chat messages, but {cause}")
        text = f"{self._system}\n\n{prompt}" if self._system else prompt
        start = self.tokenizer.bos_token
        return Rendered(text, bool(start and text.startswith(start)))

    def encode(self, prompts: list[Rendered]) -> list[list[int]]:
        tokens = {
            prompt: self.control.encode(prompt.escaped, not prompt.has_special_tokens)
            for prompt in prompts
            if BREAK in prompt.escaped
        }
        ordinary = [prompt for prompt in prompts if prompt not in tokens]
        for whole in {prompt.has_special_tokens for prompt in ordinary}:
            alike = [prompt for prompt in ordinary if prompt.has_special_tokens == whole]
            texts = [prompt.escaped for prompt in alike]
            encoded = self.tokenizer(texts, add_special_tokens=not whole, return_attention_mask=False, verbose=False)
            tokens |= zip(alike, encoded["input_ids"], strict=True)
        return [tokens[prompt] for prompt in prompts]

    def templated(
        self, messages: list[dict[str, Any]], arguments: Mapping[str, Any], what: str, is_over: bool = False
    ) -> str:
        """Returns escaped text that ends where the model goes on or, if the chat `is_over`, after its last message."""
        messages = self.control.escaped(messages, but=REPLY_TAGS)
        arguments = self._arguments | self.control.escaped(dict(arguments), but=REPLY_TAGS)
        if options := self._options & arguments.keys():
            raise InputError(f"chat_template_kwargs has {min(options)!r} for {what}, which only Trimtab may set")
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        ending = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
        arguments = {**arguments, ending: not is_over, "tokenize": False}
        failure = None
        for as_text in (False, True):  # most templates take a call's arguments as a dict, and some only as JSON
            try:
                return str(self.tokenizer.apply_chat_template(_with_arguments(messages, as_text), **arguments))
            except Exception as error:  # a template is a program, and raises what it likes
                failure = failure or error
        raise InputError(f"the model's chat template refuses {what}: {failure}") from failure

    def _learn_marks(self) -> None:
        question = {"role": "user", "content": PLACEHOLDER}
        before, _, after = self.templated([question], {}, "a trial prompt").rpartition(PLACEHOLDER)
        with contextlib.suppress(InputError):  # some templates take no system prompt
            with_system = self.templated([{"role": "system", "content": "?"}, question], {}, "a trial prompt")
            before = with_system.rpartition(PLACEHOLDER)[0] or before
        added = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token not in REPLY_TAGS]
        self._openings = tuple(token for token in added if token in before and not after.lstrip().startswith(token))
        start = self.tokenizer.bos_token
        self._start = start if start and before.startswith(start) else ""
        closing = re.split("|".join(map(re.escape, THINKING_TAGS)), after)[0].strip()
        self._closing = closing if len(closing) >= SHORTEST_CLOSING else ""
        if before.count(self._start) == 1:  # SmolLM2's start token opens every turn
            before = before.removeprefix(self._start)
        if not before.lstrip().startswith(self._openings):
            self._after_bare_start = self.control.found_in(before)


def is_blank(prompt: Prompt) -> bool:
    """Says whether a row leaves its whole prompt to the environment."""
    text = _lone_text(prompt)
    return text is not None and not text.strip()


def _lone_text(prompt: Prompt) -> str | None:
    if isinstance(prompt, str):
        return prompt
    content = prompt[0].get("content")
    return content if len(prompt) == 1 and prompt[0]["role"] == "user" and isinstance(content, str) else None


def _with_arguments(messages: list[dict[str, Any]], as_text: bool) -> list[dict[str, Any]]:
    """Gives the arguments of every call one form."""

    def converted(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": converted(call["function"])}
        arguments = call.get("arguments", {})
        if as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not as_text and isinstance(arguments, str):
            arguments = json.loads(arguments)
        return call | {"arguments": arguments}

    def with_calls_converted(message: dict[str, Any]) -> dict[str, Any]:
        calls = message.get("tool_calls")
        if not isinstance(calls, list):
            return message
        return message | {"tool_calls": list(map(converted, calls))}

    return list(map(with_calls_converted, messages))
