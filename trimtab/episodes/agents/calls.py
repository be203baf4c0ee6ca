"""An agent's call to the model and its result, in the form that all of the endpoint's APIs share."""

import json
import re
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from trimtab.episodes.environments.replies import Message, Schemas

NEUTRAL: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "seed": (),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "parallel_tool_calls": (True,),
    "tool_choice": ("auto", "none"),
}
"""These settings would change the distribution that is sampled from, unless they have one of these values."""
CONSTRAINTS = ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")
THINKING = re.compile(r"\A.*</think>", re.DOTALL)

StopString = Annotated[str, Field(min_length=1, max_length=1000)]
TokenLimit = Annotated[int, Field(ge=1)]


class Refused(Exception):
    """The request gets a 400 with this message."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


class Sampling(NamedTuple):
    max_tokens: int | None
    stop: tuple[str, ...]
    temperature: float | None
    overridden: tuple[str, ...]


class Chat(NamedTuple):
    messages: list[Message]
    """They are in the form that a chat template takes."""
    tools: Schemas
    may_call: bool
    template_arguments: dict[str, Any]
    sampling: Sampling


class Completion(NamedTuple):
    prompt_tokens: int
    tokens: list[int]
    logprobs: list[float]
    cut_off: bool
    message: Message
    """It is empty if the call was in tokens."""


class SamplingFields(BaseModel):
    """What a request may say of sampling. Clients send much else, which is ignored."""

    model_config = ConfigDict(extra="allow")

    temperature: float | None = None
    n: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] | None = None

    def sampling(self, max_tokens: int | None, form: dict[str, Any] | None = None) -> Sampling:
        """`form` is the request's format for the reply. The agent would rely on one, so that can't be overridden."""
        extra = self.model_extra or {}
        if self.n not in (None, 1):
            raise Refused("n must be 1; make one request for each reply")
        if extra.get("functions"):
            raise Refused("give the functions as tools")
        if (form or {}).get("type", "text") != "text" or any(map(extra.get, CONSTRAINTS)):
            raise Refused("a reply can't be held to a format while the model is trained; ask for it in the prompt")
        overridden = tuple(key for key, values in NEUTRAL.items() if extra.get(key) not in (None, *values))
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        return Sampling(max_tokens, stop, self.temperature, overridden)

    @property
    def may_call(self) -> bool:
        return (self.model_extra or {}).get("tool_choice") != "none"


class Part(BaseModel):
    type: str
    text: str = ""


def text_of(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((part.type for part in content if not part.type.endswith("text")), None):
        raise Refused(f"a message has a part of type {other!r:.40}, but only text can be trained on")
    return "\n".join(part.text for part in content)


def tool_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> Message:
    try:
        parsed = from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        raise Refused(f"the arguments of a call to {name!r:.60} are not JSON") from None
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}


def can_be_sent(message: Message) -> bool:
    """A sampled call may spell half of a character, or nest too deeply for the agent to send it back."""
    try:
        from_json(json.dumps(message))
    except ValueError:
        return False
    return True


def with_tool_names(messages: list[Message]) -> list[Message]:
    """A tool's result has only the id of its call, and some templates show the tool's name."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            message["name"] = names.get(message["tool_call_id"]) or message.get("name") or "unknown"
    return messages


def gist(message: Message) -> tuple[Any, ...]:
    """What a message is matched by. Clients respace a call's arguments, make up its id, and drop the thinking."""
    content = message["content"]
    if message["role"] != "assistant":
        return message["role"], content
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return "assistant", THINKING.sub("", content).strip(), calls
