"""The built-in rewards."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify


def math(response: str, answer: Any) -> float:
    """Returns 1 if the response's final answer is mathematically equal to the expected one, and otherwise 0."""
    return float(verify(_expected(str(answer)), parse(response)))


@lru_cache(maxsize=1024)
def _expected(answer: str) -> Any:
    final = answer.rpartition("####")[2].strip()  # GSM8K's answers end in "#### N"
    if re.fullmatch(r"-?\d+(\.\d+)?[eE][+-]?\d{1,3}", final):  # as LaTeX, 1e-05 is Euler's number minus 5
        final = format(Decimal(final), "f")
    elif re.fullmatch(r"-?[1-9]\d{0,2}(\s\d{3})+([.,]\d+)?", final):  # as LaTeX, 12 345 is 12 + 345
        final = "".join(final.split()).replace(",", ".")
    bare = "$" not in final and "\\boxed" not in final
    if not (parsed := parse(f"${final}$" if bare else final)):
        raise ValueError(f"the math reward can't read the answer {final!r}")
    return parsed
