"""An agent that owns its loop, on the `openai` client. Nothing in it is Trimtab's."""

import json
import ssl

from boxes import Boxes
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

CERTIFICATES = ssl.create_default_context()
"""Each new client would otherwise read them anew, which takes longer than a tiny model's whole episode."""

LOOK = {
    "name": "look",
    "description": "Look into a box.",
    "parameters": {"type": "object", "properties": {"box": {"type": "string"}}, "required": ["box"]},
}


async def run(base_url: str, api_key: str, model: str, row: dict) -> float:
    boxes = Boxes()
    boxes.reset(**row)
    messages = list(row["prompt"])
    http = DefaultAsyncHttpxClient(verify=CERTIFICATES)
    async with AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http) as client:
        for _ in range(5):
            completion = await client.chat.completions.create(
                model=model, messages=messages, tools=[{"type": "function", "function": LOOK}]
            )
            reply = completion.choices[0].message
            if not reply.tool_calls:
                return float(reply.content.strip() == boxes.digit)
            messages.append(reply)
            for call in reply.tool_calls:
                seen = await boxes.look(str(json.loads(call.function.arguments).get("box")))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": seen})
    return 0.0
