"""OpenAI's `/chat/completions`."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from trimtab.episodes.agents.calls import (
    Chat,
    Completion,
    Part,
    SamplingFields,
    TokenLimit,
    text_of,
    tool_call,
    with_tool_names,
)
from trimtab.episodes.agents.episode import AgentEpisode
from trimtab.episodes.environments.replies import Message


class Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(BaseModel):
    id: str = ""
    function: Function


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None

    def for_the_template(self) -> Message:
        message: Message = {"role": "system" if self.role == "developer" else self.role}
        message["content"] = text_of(self.content)
        if self.role == "tool":
            message |= {"tool_call_id": self.tool_call_id or "", "name": self.name}
        if self.tool_calls:
            message["tool_calls"] = [tool_call(each.id, **dict(each.function)) for each in self.tool_calls]
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        return message


class Tool(BaseModel):
    type: Literal["function"]
    function: dict[str, Any]


class ChatRequest(SamplingFields):
    model: str = ""
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    response_format: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    async def answer(self, episode: AgentEpisode) -> dict[str, Any]:
        chat = Chat(
            messages=with_tool_names([message.for_the_template() for message in self.messages]),
            tools=[dict(tool) for tool in self.tools or ()],
            may_call=self.may_call,
            template_arguments=self.chat_template_kwargs or {},
            sampling=self.sampling(self.max_completion_tokens or self.max_tokens, self.response_format),
        )
        completion = await episode.chat(chat)
        counts = completion.prompt_tokens, len(completion.tokens)
        return {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [_choice(completion)],
            "usage": {"prompt_tokens": counts[0], "completion_tokens": counts[1], "total_tokens": sum(counts)},
        }

    def events(self, answer: dict[str, Any]) -> Iterator[str]:
        """The whole reply comes in one delta, since a call of a tool can be read only once it is whole."""
        (choice,) = answer["choices"]
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        head = answer | {"object": "chat.completion.chunk", "usage": None}
        chunks = [
            head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        ]
        if (self.stream_options or {}).get("include_usage"):
            chunks.append(head | {"choices": [], "usage": answer["usage"]})
        yield from (f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        yield "data: [DONE]\n\n"


def calls_in(message: Message) -> list[dict[str, str]]:
    """Each call's `id`, `name` and `arguments`, the last as JSON."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [
        {"id": f"call_{secrets.token_hex(8)}", "name": each["name"], "arguments": json.dumps(each["arguments"])}
        for each in functions
    ]


def _choice(completion: Completion) -> dict[str, Any]:
    said = completion.message
    message: Message = {"role": "assistant", "content": said["content"]}
    reason = "length" if completion.cut_off else "stop"
    if calls := calls_in(said):
        message["tool_calls"] = [{"id": call.pop("id"), "type": "function", "function": call} for call in calls]
        message["content"] = said["content"] or None
        reason = "tool_calls"
    if thinking := said.get("reasoning_content") or said.get("thinking"):
        message["reasoning_content"] = thinking
    return {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
