"""Says which rewards a host loads, with their names and weights, and the user's own advantage function."""

import difflib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from trimtab.config.user_code.loading import name_of
from trimtab.episodes.rewards.conventions import Reward
from trimtab.episodes.rewards.loading import BadReward, load_functions
from trimtab.episodes.rewards.scoring import numbers_of

Advantage = Callable[[list[float], list[int]], list[float]]


class RewardSet(NamedTuple):
    functions: dict[str, str]
    """Each reward's `FILE.py:FUNCTION` by its name. With an empty name, it goes by its function's."""
    weights: dict[str, float]
    advantage: str | None = None

    def load_rewards(self, *also_weighted: str) -> list[Reward]:
        rewards: dict[str, Reward] = {}
        for given, where in self.functions.items():
            functions = load_functions(where)
            for function in functions:
                name = given if given and len(functions) == 1 else "/".join(filter(None, (given, name_of(function))))
                if name in rewards:  # a list may have two lambdas
                    name += f"_{len(rewards) + 1}"
                rewards[name] = Reward(function, name, self.weights.get(name, self.weights.get(given, 1.0)))
        for name in self.weights.keys() - rewards.keys() - self.functions.keys() - set(also_weighted):
            nearest = difflib.get_close_matches(name, rewards, n=len(rewards), cutoff=0)
            raise BadReward(f"reward.weights has {name!r}, but the rewards are named {', '.join(nearest)}")
        return list(rewards.values())

    def load_advantage(self) -> Advantage | None:
        if self.advantage is None:
            return None
        function, *_ = load_functions(self.advantage)
        takes_lengths = "lengths" in inspect.signature(function).parameters

        def advantages(rewards: list[float], lengths: list[int]) -> list[float]:
            result: Any = function(list(rewards), **({"lengths": lengths} if takes_lengths else {}))
            found = numbers_of(result)
            if found is None or len(found) != len(rewards):
                raise BadReward(
                    f"algorithm.advantage returned {result!r:.100}, but should return {len(rewards)} finite numbers"
                )
            return found

        return advantages
