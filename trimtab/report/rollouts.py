"""Chooses the sample rollouts that a page shows."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from trimtab.report.records import Sample
from trimtab.report.spacing import spaced
from trimtab.report.words import shortened

PROMPT_CHARACTERS = 2000
RESPONSE_CHARACTERS = 4000
CONVERSATION_CHARACTERS = 24_000
MOST_MESSAGES = 8
MOST_TURNS = 100


class Rollout(NamedTuple):
    row: int | None
    reward: float | None
    prompt: list[tuple[str, str]]
    """The role and the text of each message."""
    response: list[tuple[str, str]]
    """The same for all that followed the prompt. Without an environment, that is one response."""


def chosen_rollouts(samples: Sequence[Sample], most_steps: int) -> dict[int, list[Rollout]]:
    """The best and the worst rollout of up to `most_steps` evenly spaced steps, latest first."""
    by_step = defaultdict(list)
    for sample in samples:
        by_step[sample.step].append(sample)
    steps = sorted(by_step, reverse=True)
    chosen = {}
    for step in (steps[index] for index in spaced(len(steps), most_steps)):
        ranked = sorted(by_step[step], key=lambda sample: (sample.reward is None, -(sample.reward or 0)))
        chosen[step] = [_rollout(ranked[index]) for index in spaced(len(ranked), 2)]
    return chosen


def _rollout(sample: Sample) -> Rollout:
    turns = list(map(_turn, sample.messages or ())) or [("response", _text(sample.response))]
    if (extra := len(turns) - MOST_TURNS) > 1:
        turns[MOST_TURNS // 2 : -MOST_TURNS // 2] = [("…", f"[{extra} messages left out]")]
    each = min(RESPONSE_CHARACTERS, CONVERSATION_CHARACTERS // len(turns))
    return Rollout(
        sample.row, sample.reward, _messages(sample.prompt), [(role, shortened(text, each)) for role, text in turns]
    )


def _turn(message: dict[str, Any]) -> tuple[str, str]:
    """A message's role, and its thinking, text and tool calls."""
    calls = message.get("tool_calls")
    parts = [message.get(key) for key in ("reasoning_content", "thinking", "content")]
    if isinstance(calls, list):
        parts += [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    role = " ".join(_text(message[key]) for key in ("role", "name") if message.get(key))
    return f"{role:.60}", "\n".join(map(_text, filter(None, parts)))


def _messages(prompt: Any) -> list[tuple[str, str]]:
    if not (prompt and isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)):
        return [("prompt", shortened(_text(prompt), PROMPT_CHARACTERS))]
    messages = [(f"{_text(each.get('role', 'prompt')):.40}", _text(each.get("content", each))) for each in prompt]
    if (extra := len(messages) - MOST_MESSAGES) > 1:
        messages[1 : 1 + extra] = [("…", f"[{extra} messages left out]")]
    return [(role, shortened(text, PROMPT_CHARACTERS // len(messages))) for role, text in messages]


def _text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
