def score(response: str, answer: str) -> float:
    return float(response == answer)
