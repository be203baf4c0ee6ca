"""vLLM's `/inference/v1/generate`, for a client that renders and parses its own tokens."""

import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from trimtab.episodes.agents.calls import SamplingFields, TokenLimit
from trimtab.episodes.agents.episode import AgentEpisode


class Parameters(SamplingFields):
    max_tokens: TokenLimit | None = None


class GenerateRequest(BaseModel):
    token_ids: list[Annotated[int, Field(ge=0)]] = Field(min_length=1)
    sampling_params: Parameters = Parameters()
    stream: Literal[False] | None = None
    features: None = None
    """It would have images."""

    async def answer(self, episode: AgentEpisode) -> dict[str, Any]:
        parameters = self.sampling_params
        completion = await episode.generate(self.token_ids, parameters.sampling(parameters.max_tokens))
        pairs = zip(completion.tokens, completion.logprobs, strict=True)
        choice = {
            "index": 0,
            "token_ids": completion.tokens,
            "logprobs": {"content": [{"token": f"token_id:{token}", "logprob": each} for token, each in pairs]},
            "finish_reason": "length" if completion.cut_off else "stop",
        }
        return {"request_id": secrets.token_hex(12), "choices": [choice]}

    def events(self, answer: dict[str, Any]) -> Iterator[str]:
        return iter(())
