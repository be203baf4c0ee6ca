"""One response to one prompt, finished or not."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(slots=True)
class Rollout:
    """A rollout has all that another engine needs to continue it, so handing it over loses only the KV cache.

    The arrays have one entry for each response token. They are not lists because arrays unpickle in one copy, and a
    single driver process receives the rollouts of every sampler.
    """

    group_id: int
    index: int
    """The rollout's position in its group."""
    prompt: Sequence[int]
    max_tokens: int
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    """Each is taken from the distribution that the token was drawn from, which is after temperature."""
    versions: "array[int]" = field(default_factory=lambda: array("i"))
    loss_mask: bytearray = field(default_factory=bytearray)
    """0 marks a token that the model didn't choose, such as tool output."""
    text: str = ""
    """The decoded response. Engines know only tokens, so the caller fills this in once the rollout has finished."""
    temperature: float | None = None
    """It replaces the engine's temperature, and 0 takes the likeliest token."""
    top_p: float = 1.0
    top_k: int | None = None
    """These two are for evaluations. The trainer takes every token to be drawn from the whole distribution."""
    stop: tuple[str, ...] = ()
    """Stop strings of its own, beside the engine's."""
    cut_off: bool = False
    """Whether the rollout ended at `max_tokens`, and not at a stop token or a stop string."""
    is_turn: bool = False
    """Whether this is one turn of an episode. The engine then keeps its KV states for the next, while it has room."""
    prefix_tag: str | None = None
    """The engine's name for the cached prefix. Copy it to the episode's next turn, which may then reuse that prefix."""

    @property
    def context(self) -> list[int]:
        return [*self.prompt, *self.tokens]

    @property
    def context_tokens(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def append(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        self.loss_mask.append(True)

    def take_back(self) -> None:
        """Undo the last `append`."""
        for column in (self.tokens, self.logprobs, self.versions, self.loss_mask):
            column.pop()

    def add_turn(self, turn: "Rollout") -> None:
        """Add a finished turn to the rollout of a whole episode."""
        self.tokens += turn.tokens
        self.logprobs += turn.logprobs
        self.versions += turn.versions
        self.loss_mask += turn.loss_mask
        self.text = turn.text
        self.cut_off = turn.cut_off
        self.prefix_tag = turn.prefix_tag

    def add_observation(self, tokens: Sequence[int]) -> None:
        """Add tokens that the model didn't choose. They are left out of the loss."""
        self.tokens.extend(tokens)
        self.logprobs.extend([0.0] * len(tokens))
        self.versions += self.versions[-1:] * len(tokens)
        self.loss_mask += bytes(len(tokens))
