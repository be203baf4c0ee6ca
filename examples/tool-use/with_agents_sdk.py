"""The same agent on OpenAI's Agents SDK: `pip install openai-agents`."""

import ssl

from agents import Agent, AgentsException, OpenAIProvider, RunConfig, Runner, function_tool
from boxes import Boxes
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

CERTIFICATES = ssl.create_default_context()
"""Each new client would otherwise read them anew, which takes longer than a tiny model's whole episode."""


async def run(base_url: str, api_key: str, model: str, row: dict) -> float:
    boxes = Boxes()
    boxes.reset(**row)
    agent = Agent(name="finder", model=model, tools=[function_tool(boxes.look)])
    http = DefaultAsyncHttpxClient(verify=CERTIFICATES)
    async with AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http) as client:
        # With tracing, the SDK uploads every conversation to OpenAI.
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
        try:
            result = await Runner.run(agent, row["prompt"], max_turns=5, run_config=config)
        except AgentsException:  # the model took too many turns, or called a tool that doesn't exist
            return 0.0
    return float(result.final_output.strip() == boxes.digit)
