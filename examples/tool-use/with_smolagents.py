"""An agent on smolagents: `pip install smolagents openai`.

smolagents wants an answer as a call, and writes earlier calls out as text. The tiny model knows neither form, so the
reward is for looking into the right box, and the prompt is cut down to fit the model's context.
"""

from smolagents import EMPTY_PROMPT_TEMPLATES, LogLevel, OpenAIModel, ToolCallingAgent, tool


def run(base_url: str, api_key: str, model: str, row: dict) -> float:
    opened = []

    @tool
    def look(box: str) -> str:
        """Look into a box.

        Args:
            box: The letter on the box.
        """
        opened.append(box)
        return "7"

    agent = ToolCallingAgent(
        [look],
        OpenAIModel(model, api_base=base_url, api_key=api_key),
        prompt_templates=EMPTY_PROMPT_TEMPLATES,
        max_steps=1,
        verbosity_level=LogLevel.OFF,
    )
    agent.run(row["prompt"][0]["content"])
    return float(row["first"] in opened)
