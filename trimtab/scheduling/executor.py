"""The coordinator's orders. An executor carries them out, on real slots or on simulated ones."""

from typing import Protocol

from trimtab.scheduling.ledger import Ticket


class Executor(Protocol):
    """No order blocks, and a sampler carries out its orders in the order given.

    The executor answers an order later, by calling the coordinator's method that its docstring names after the colon.
    """

    def generate(self, slot: int, ticket: Ticket) -> None:
        """Start a group, or resume one that was handed back: `sampled`, then `scored` or `failed`.

        With an environment, this starts those of the group's turns that are ready, and `turns_ready` reports the next.
        """

    def open(self, ticket: Ticket) -> None:
        """Start the environments of a new group, which takes no seat yet: `turns_ready`, or `failed`."""

    def set_concurrency(self, rollouts: int) -> None:
        """Set the number of seats of every sampler, present and future. This needs no answer."""

    def load_weights(self, slot: int, version: int) -> None:
        """Wake the engine if need be, then load and confirm the newest weights: `loaded`."""

    def update_weights(self, slots: list[int], version: int) -> None:
        """Load the weights of the step that has just ended, while the trainer is free to send them: `loaded`."""

    def release(self, slot: int) -> None:
        """Hand back the unfinished rollouts and put the engine to sleep: `released`."""

    def train(self, tickets: list[Ticket], version: int, learning_rate_scale: float) -> None:
        """Take one step from `version`, and publish the new weights: `stepped`."""

    def resize_trainer(self, trainers: int) -> None:
        """Move the trainer's state to the first `trainers` slots: `trainer_resized`."""

    def use_slots(self, slots: int) -> None:
        """Give the highest-numbered slots back to the cluster, or take back as many as it has: `cluster_resized`."""

    def discard(self, tickets: list[Ticket]) -> None:
        """Forget these groups, which are all the groups not in training, and issue their prompts again next.

        Their seats are reported free through `sampled`, and nothing else is heard of them.
        """
