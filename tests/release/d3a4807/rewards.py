def score(response: str, answer: str) -> float:
    """The share of the response's digits that are at most the answer, so that even a random model's rewards vary."""
    return sum(each.isdigit() and each <= answer for each in response) / max(len(response), 1)
