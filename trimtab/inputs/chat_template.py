"""Turns a prompt into the text that the model sees, and that text into tokens."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from trimtab.errors import InputError
from trimtab.inputs.messages import Prompt

PLACEHOLDER = "trimtab-placeholder"
SHORTEST_CLOSING = 6
"""A template that ends the user's turn with less text than this can't be recognised by it."""


class Rendered(NamedTuple):
    text: str
    has_special_tokens: bool
    """If it hasn't, the tokenizer adds its usual ones, such as the start token."""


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
        self.tokenizer, self.applies = tokenizer, bool(apply and tokenizer.chat_template)
        self._system, self._apply, self._arguments = system_prompt, apply, dict(arguments or {})
        self._options = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
        self._openings: tuple[str, ...] = ()
        self._start = self._closing = ""
        if self.applies and apply == "auto":
            with contextlib.suppress(InputError):  # a real prompt will be refused too, with a better message
                self._learn_marks()

    def is_templated(self, prompt: Prompt) -> bool:
        """Says whether text starts with one of the template's tokens, or has its change from user to assistant."""
        if not isinstance(prompt, str):
            return False
        return prompt.lstrip().startswith(self._openings) or bool(self._closing and self._closing in prompt)

    def render(self, prompt: Prompt, arguments: Mapping[str, Any], what: str) -> Rendered:
        """`arguments` are the row's own, which override the job's. `what` names the row in an error."""
        if self.applies and not self.is_templated(prompt):
            return Rendered(self._templated(prompt, self._arguments | dict(arguments), what), True)
        if not isinstance(prompt, str):
            cause = "the model has no chat template" if self._apply else "data.apply_chat_template is false"
            raise InputError(f"{what} holds chat messages, but {cause}")
        if self.applies:
            return Rendered(prompt if prompt.lstrip().startswith(self._start) else self._start + prompt, True)
        text, start = f"{self._system}\n\n{prompt}" if self._system else prompt, self.tokenizer.bos_token
        return Rendered(text, bool(start and text.startswith(start)))

    def encode(self, prompts: list[Rendered]) -> list[list[int]]:
        tokens: dict[Rendered, list[int]] = {}
        for whole in {prompt.has_special_tokens for prompt in prompts}:
            alike = [prompt for prompt in prompts if prompt.has_special_tokens == whole]
            texts = [prompt.text for prompt in alike]
            encoded = self.tokenizer(texts, add_special_tokens=not whole, return_attention_mask=False, verbose=False)
            tokens |= zip(alike, encoded["input_ids"], strict=True)
        return [tokens[prompt] for prompt in prompts]

    def _templated(self, prompt: Prompt, arguments: dict[str, Any], what: str) -> str:
        if options := self._options & arguments.keys():
            raise InputError(f"chat_template_kwargs has {min(options)!r} for {what}, which only Trimtab may set")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        ending = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **{ending: True}, **arguments))
        except Exception as error:  # a template is a program, and raises what it likes
            raise InputError(f"the model's chat template refuses {what}: {error}") from error

    def _learn_marks(self) -> None:
        before, _, after = self._templated(PLACEHOLDER, {}, "a trial prompt").rpartition(PLACEHOLDER)
        self._openings = tuple(token for token in self.tokenizer.get_added_vocab() if token.strip() and token in before)
        self._start = start if (start := self.tokenizer.bos_token) and before.startswith(start) else ""
        closing = after.partition("<think>")[0].strip()
        self._closing = closing if len(closing) >= SHORTEST_CLOSING else ""
