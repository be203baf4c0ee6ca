"""OpenAI's `/responses`, as far as the Agents SDK needs it. Nothing is stored, so a request has its whole history."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from trimtab.episodes.agents.api_chat import calls_in
from trimtab.episodes.agents.calls import (
    Chat,
    Part,
    Refused,
    SamplingFields,
    TokenLimit,
    text_of,
    tool_call,
    with_tool_names,
)
from trimtab.episodes.agents.episode import AgentEpisode
from trimtab.episodes.environments.replies import Message


class Item(BaseModel):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Part] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[Part] | None = None


class Tool(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Literal["function"]
    name: str

    def schema_for_the_template(self) -> dict[str, Any]:
        known = {key: value for key, value in self if key in ("name", "description", "parameters") and value}
        return {"type": "function", "function": known}


class Text(BaseModel):
    format: dict[str, Any] | None = None


class ResponsesRequest(SamplingFields):
    model: str = ""
    input: str | list[Item]
    instructions: str | None = None
    tools: list[Tool] | None = None
    max_output_tokens: TokenLimit | None = None
    text: Text | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    stream: bool | None = None

    async def answer(self, episode: AgentEpisode) -> dict[str, Any]:
        if self.previous_response_id or self.conversation:
            raise Refused("responses aren't stored; send the whole history as the input")
        tools = [tool.schema_for_the_template() for tool in self.tools or ()]
        sampling = self.sampling(self.max_output_tokens, self.text.format if self.text else None)
        completion = await episode.chat(Chat(self._messages(), tools, self.may_call, {}, sampling))
        counts = completion.prompt_tokens, len(completion.tokens)
        return {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "completed",  # the Agents SDK fails on an incomplete one, where a short reply only scores less
            "output": _output(completion.message),
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "usage": {
                "input_tokens": counts[0],
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": counts[1],
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": sum(counts),
            },
        }

    def events(self, answer: dict[str, Any]) -> Iterator[str]:
        events = [{"type": "response.created", "response": answer | {"status": "in_progress", "output": []}}]
        for index, item in enumerate(answer["output"]):
            about = {"output_index": index, "item": item}
            events.append({"type": "response.output_item.added", **about})
            if item["type"] == "message":
                place = {"output_index": index, "item_id": item["id"], "content_index": 0, "logprobs": []}
                events.append({"type": "response.output_text.delta", "delta": item["content"][0]["text"], **place})
            events.append({"type": "response.output_item.done", **about})
        events.append({"type": "response.completed", "response": answer})
        for number, event in enumerate(events):
            yield f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': number})}\n\n"

    def _messages(self) -> list[Message]:
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [Item(content=self.input)] if isinstance(self.input, str) else self.input:
            if item.type == "message":
                role = "system" if item.role == "developer" else item.role
                messages.append({"role": role, "content": text_of(item.content)})
            elif item.type == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                messages[-1].setdefault("tool_calls", []).append(tool_call(item.call_id, item.name, item.arguments))
            elif item.type == "function_call_output":
                messages.append({"role": "tool", "content": text_of(item.output), "tool_call_id": item.call_id})
        if not messages:
            raise Refused("the input has no message")
        return with_tool_names(messages)


def _output(message: Message) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = [
        {"type": "function_call", "call_id": call.pop("id"), **call} for call in calls_in(message)
    ]
    if message["content"] or not items:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        items.insert(0, {"type": "message", "role": "assistant", "content": [text]})
    return [item | {"id": f"item_{secrets.token_hex(8)}", "status": "completed"} for item in items]
