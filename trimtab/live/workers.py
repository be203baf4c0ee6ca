"""Carries the coordinator's orders to the real workers."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from trainer.batch import Batch, teaches
from trimtab.cluster.sampler_client import MAKE_ROOM
from trimtab.cluster.trainer_client import TrainerGroup
from trimtab.cluster.weight_sync import WeightSync
from trimtab.live.evaluation import Evaluation
from trimtab.live.group_store import Groups, LiveGroup
from trimtab.live.run import Run
from trimtab.live.sampling import Sampling
from trimtab.live.stop_rule import LiveGoal
from trimtab.live.tasks import Tasks
from trimtab.scheduling.coordinator import Coordinator
from trimtab.scheduling.ledger import Ticket

SAMPLE_EVERY_STEPS = 10


class Fleet:
    """The live `Workers`."""

    def __init__(
        self,
        run: Run,
        tasks: Tasks,
        groups: Groups,
        goal: LiveGoal,
        evaluation: Evaluation | None,
        between_steps: Callable[[], Awaitable[None]],
    ) -> None:
        """`between_steps` has the trainers to itself."""
        self._run, self._job, self._tasks, self._groups = run, run.checked.job, tasks, groups
        self._goal, self._between_steps = goal, between_steps
        self.trainers = TrainerGroup(run.slots, self._job, run.rendezvous, run.micro_batch_tokens, run.say)
        self.sync = WeightSync(self.trainers, self._job.cluster, run.rendezvous, run.say)
        self.sampling = Sampling(run, tasks, groups, self.trainers, self.sync, evaluation)
        self._links = self.sampling.links

    def start(self, coordinator: Coordinator, time_s: float) -> None:
        self._coordinator, self._started = coordinator, time.monotonic() - time_s
        self.sampling.start(coordinator, self.now)
        coordinator.start(time_s)

    def generate(self, slot: int, ticket: Ticket) -> None:
        self._links[slot].order("generate", self._groups.place(ticket.id, slot))

    def set_concurrency(self, rollouts: int) -> None:
        for link in self._links.values():
            link.order("set_concurrency", rollouts)

    def load_weights(self, slot: int, version: int) -> None:
        roles = self._coordinator.roles
        if self._job.cluster.device == "cuda" and self._job.train.offload and slot < roles.trainers:
            self._links[slot].order(MAKE_ROOM[0])
        self.sync.load(self._links[slot], version, waking=roles.engines[slot] == "waking")

    def release(self, slot: int) -> None:
        self._links[slot].order("release")

    def train(self, tickets: list[Ticket], version: int, learning_rate_scale: float) -> None:
        groups = [self._groups.remove(ticket.id) for ticket in tickets]
        self._tasks.spawn("training", self._train(groups, version, learning_rate_scale))

    def regroup(self, trainers: int) -> None:
        self.trainers.holds = max(self.trainers.holds, trainers)
        self._tasks.spawn("resizing", self._regroup(trainers))

    def discard(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            self._groups.order.again(self._groups.remove(ticket.id).row)
        for slot in self._coordinator.scheduler.samplers:
            self._links[slot].order("discard")

    def now(self) -> float:
        return time.monotonic() - self._started

    async def _train(self, groups: list[LiveGroup], version: int, learning_rate_scale: float) -> None:
        settings = self._job.train
        batch = Batch(
            groups=[group.samples for group in groups],
            version=version,
            learning_rate=settings.learning_rate * learning_rate_scale,
            measure_noise=version % settings.noise_every_steps == 0,
        )
        result, reading = await self.trainers.step(batch)
        if result.computed_tokens and not result.updated:
            self._run.say(f"warning: the gradient of step {version + 1} was not finite, so it was not applied")
        if version % SAMPLE_EVERY_STEPS == 0:
            self._keep_samples(version + 1, groups)
        self._goal.trained(groups, result)
        self._goal.notes["faults"] = self._run.faults.count
        if result.updated:
            self.sync.begin()
        # This step's broadcast is still to come, so the last one's time stands in for it.
        self._coordinator.stepped(
            replace(reading, publish_s=reading.publish_s + self.sync.last_s), self.now(), hold=True
        )
        await self.sync.send()
        await self._between_steps()
        self._coordinator.carry_on(self.now())

    async def _regroup(self, trainers: int) -> None:
        await self.trainers.form(trainers)
        await self.trainers.publish()  # the old ranks own the last copy, and the run no longer watches over them
        self._coordinator.regrouped(self.now())

    def _keep_samples(self, step: int, groups: list[LiveGroup]) -> None:
        """The best and the worst response to one prompt."""
        group = next((group for group in groups if teaches(group.samples)), groups[0])
        ranked = sorted(zip(group.samples, group.finished, strict=True), key=lambda pair: pair[0].reward)
        prompt = self._run.checked.train.dataset.prompt(group.row)
        for sample, rollout in (ranked[-1], ranked[0]):
            record = {"step": step, "row": group.row, "prompt": prompt, "response": rollout.text}
            self._run.folder.append("samples", record | {"reward": sample.reward})
