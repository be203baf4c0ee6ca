"""A guessing game with hints, written as an environment with `reset` and `step`."""

from typing import Any

GUESSES = 3


class Game:
    """The reward comes at the end. It is the chance of naming the number with what the guesses have found out."""

    def reset(self, row: dict[str, Any]) -> None:
        self.low = row["low"]
        self.high = row["high"]
        self._secret = row["secret"]
        self._guesses = 0

    def step(self, text: str) -> tuple[str, float, bool]:
        hint = self._hint(text)
        self._guesses += 1
        done = hint == "right" or self._guesses == GUESSES
        reward = 1 / (self.high - self.low + 1) if done else 0.0
        return hint, reward, done

    def _hint(self, text: str) -> str:
        """Answer a guess, and narrow the range of the numbers that are still possible."""
        if not text.isdecimal():
            return "what"
        guess = int(text)
        if guess < self._secret:
            self.low = max(self.low, guess + 1)
            return "higher"
        if guess > self._secret:
            self.high = min(self.high, guess - 1)
            return "lower"
        self.low = self.high = guess
        return "right"
