"""Chooses the sample rollouts that a page shows."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from trimtab.report.records import Sample
from trimtab.report.series import spaced
from trimtab.report.words import shortened

PROMPT_CHARACTERS = 2000
RESPONSE_CHARACTERS = 4000
MOST_MESSAGES = 8


class Rollout(NamedTuple):
    row: int | None
    reward: float | None
    prompt: list[tuple[str, str]]
    """The role and the text of each message."""
    response: str


def chosen_rollouts(samples: Sequence[Sample], most_steps: int) -> dict[int, list[Rollout]]:
    """The best and the worst rollout of up to `most_steps` evenly spaced steps, latest first."""
    by_step = defaultdict(list)
    for sample in samples:
        by_step[sample.step].append(sample)
    steps, chosen = sorted(by_step, reverse=True), {}
    for step in (steps[index] for index in spaced(len(steps), most_steps)):
        ranked = sorted(by_step[step], key=lambda sample: (sample.reward is None, -(sample.reward or 0)))
        chosen[step] = [_rollout(ranked[index]) for index in spaced(len(ranked), 2)]
    return chosen


def _rollout(sample: Sample) -> Rollout:
    response = shortened(_text(sample.response), RESPONSE_CHARACTERS)
    return Rollout(sample.row, sample.reward, _messages(sample.prompt), response)


def _messages(prompt: Any) -> list[tuple[str, str]]:
    if not (prompt and isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)):
        return [("prompt", shortened(_text(prompt), PROMPT_CHARACTERS))]
    messages = [(f"{_text(each.get('role', 'prompt')):.40}", _text(each.get("content", each))) for each in prompt]
    if (extra := len(messages) - MOST_MESSAGES) > 1:
        messages[1 : 1 + extra] = [("…", f"[{extra} messages left out]")]
    return [(role, shortened(text, PROMPT_CHARACTERS // len(messages))) for role, text in messages]


def _text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
