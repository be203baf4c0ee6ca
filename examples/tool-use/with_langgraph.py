"""The same agent as a LangGraph graph: `pip install langchain langchain-openai`."""

from boxes import Boxes
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from langsmith import tracing_context


async def run(base_url: str, api_key: str, model: str, row: dict) -> float:
    boxes = Boxes()
    boxes.reset(**row)
    graph = create_agent(ChatOpenAI(base_url=base_url, api_key=api_key, model=model), tools=[boxes.look])
    try:
        with tracing_context(enabled=False):  # with tracing, every conversation is uploaded to LangSmith
            state = await graph.ainvoke({"messages": row["prompt"]}, {"recursion_limit": 10})
    except GraphRecursionError:
        return 0.0
    return float(state["messages"][-1].text.strip() == boxes.digit)
