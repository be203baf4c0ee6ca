"""What passes between the driver and a runner while an episode is played, whoever plays it.

An episode is a list of segments. A segment is one sequence of tokens: a prompt, and then replies with whatever came
between them. Tools and environments only ever add to their first. An agent that rewrites its history starts another.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Ask(NamedTuple):
    """Add these tokens to a segment, or start a new one with them, and sample a reply."""

    episode: int
    segment: int
    tokens: list[int]
    max_tokens: int
    stop: tuple[str, ...] = ()


class Reply(NamedTuple):
    episode: int
    segment: int
    tokens: list[int]
    logprobs: list[float]
    cut_off: bool


class End(NamedTuple):
    """The episode is over, and no reply to it is under way."""

    episode: int
    messages: list[dict[str, Any]]
    """All that was said after the row's prompt."""
    out_of_tokens: bool = False
    tool_calls: int = 0
    tool_errors: tuple[str, ...] = ()
    overridden: tuple[str, ...] = ()
    """The settings of an agent's requests that were not obeyed."""


Event = Ask | End


def overrides_in_words(names: Iterable[str]) -> str:
    return (
        f"The agent's requests set {', '.join(sorted(names))}, which the endpoint overrides, because training needs "
        "samples from the model's whole distribution at rollout.temperature."
    )
