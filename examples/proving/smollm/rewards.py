import re


def score(response: str, answer: str) -> float:
    """Half for starting with the right plural, and the other half for then ending the sentence."""
    if not re.match(rf" {re.escape(answer)}\b", response):
        return 0.0
    return 1.0 if response == f" {answer}." else 0.5
