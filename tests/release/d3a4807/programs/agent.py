"""Tools, both kinds of environment and an episode's rewards, as docs/agents.md describes them."""


def look(box: str) -> str:
    """Look into a box.

    Args:
        box: The letter on the box.
    """
    return "7" if box == "a" else "empty"


TOOLS = [look]


class Game:
    """Reset and step. A reply is paid for its share of digits, so that even a random model's rewards vary."""

    def reset(self, row):
        self.turns = 0
        return "see a"

    def step(self, text):
        self.turns += 1
        return "see b", sum(map(str.isdigit, text)) / max(len(text), 1), self.turns == 2

    def close(self):
        pass


class Boxes:
    """TRL's kind."""

    def reset(self, answer, **row):
        self.answer = answer
        return " see a"

    async def open(self, box: str) -> str:
        """Open a box.

        Args:
            box: The letter on the box.
        """
        return self.answer

    def get_reward(self):
        return 0.25


def last_reply(response, answer, messages, environment):
    assert messages[0]["role"] == "assistant"
    return float(response == answer)


def found(completions, environments, **kwargs):
    return [float(messages[-1]["content"] == boxes.answer) for messages, boxes in zip(completions, environments)]
