CREDIT_FOR_A_WRONG_PLACE = 0.2


def score(response: str, answer: str) -> float:
    """The share of the answer's words that are in their places, with a little credit for one in another's place."""
    wanted = answer.split()
    total = 0.0
    for given, word in zip(response.split(), wanted, strict=False):
        if given == word:
            total += 1
        elif given in wanted:
            total += CREDIT_FOR_A_WRONG_PLACE
    return total / len(wanted)
