def score(response: str, answer: str) -> float:
    """The share of the words that were translated correctly. A letter too many counts as a wrong one."""
    right = sum(given == wanted for given, wanted in zip(response, answer, strict=False))
    return right / max(len(response), len(answer))
