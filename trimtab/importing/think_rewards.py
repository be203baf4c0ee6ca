"""Rewards for a response that thinks between think tags, and then answers between answer tags.

They give the scores of open-r1's rewards of the same names.
"""

import re

MARKS = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")
WHOLE_FORM = re.compile(r"<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>(?=\n|\Z)", re.DOTALL)


def format(response: str) -> float:
    """1 if the response begins with both parts, each tag on a line of its own."""
    return float(WHOLE_FORM.match(response) is not None)


def tag_count(response: str) -> float:
    """The share of the four tags that are there just once."""
    return sum(response.count(mark) == 1 for mark in MARKS) / len(MARKS)
