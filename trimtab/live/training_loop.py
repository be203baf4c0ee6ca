"""The training loop of a live run. Sampling and scoring go on beside it, in the background tasks of `LiveExecutor`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from controller.observation import TrainerReading
from trainer.batch import Batch, StepResult, longest_sequence
from trimtab.cluster.faults import Faults
from trimtab.cluster.trainer_client import SequenceTooLong, TrainerClient
from trimtab.cluster.weight_sync import WeightSync
from trimtab.config.job import DEFAULT_STEPS, Job
from trimtab.episodes.rewards.pool import Scorer
from trimtab.live.executor import LiveExecutor, Resize, Step
from trimtab.live.group_store import StoredGroup
from trimtab.live.prompts.order import PromptOrder
from trimtab.live.rollout_log import RolloutLog
from trimtab.live.stop_rule import LiveStopRule
from trimtab.records.run_folder import RunFolder

SAMPLE_EVERY_STEPS = 10
ALARMING_GAP = {"bfloat16": 0.15, "float32": 0.01}
"""A mean difference between the sampler's and the trainer's log-probabilities at lag 0 that rounding can't explain."""
MOSTLY_MASKED = 0.4
MASKED_STEPS = 10
"""A run is warned once its loss has dropped this share of the tokens in so many steps in a row."""
FEW_PROMPTS = 3
FEW_PROMPTS_SHARE = 0.005
"""Only so many prompts are left out for lack of memory. More would bias training toward short responses."""


@dataclass(kw_only=True)
class TrainingLoop:
    job: Job
    executor: LiveExecutor
    trainer: TrainerClient
    weight_sync: WeightSync
    prompts: PromptOrder
    rewards: Scorer
    stop_rule: LiveStopRule
    faults: Faults
    folder: RunFolder
    rollouts: RolloutLog
    checkpoint_if_due: Callable[[], Awaitable[None]]
    keep_model_if_due: Callable[[int], Awaitable[None]]
    say: Callable[[str], None]
    _warned_of_gap: bool = False
    _masked_steps: int = 0

    async def run(self, start_time_s: float) -> None:
        """Train until the stop rule is met, or until something else stops the coordinator."""
        coordinator = self.executor.coordinator
        now = self.executor.now
        self._tell_rewards_the_progress(coordinator.scheduler.version)
        self.executor.start(start_time_s)  # the samplers wake, load the weights and get their first prompts

        # An order comes when a batch of scored groups is ready, or when the slots for a role move are free.
        while order := await self.executor.next_trainer_order():
            if isinstance(order, Resize):
                await self.trainer.resize(order.trainers)
                coordinator.trainer_resized(now())
                continue

            # 1. Keep the model if it is due, now that its evaluation is known, and take the step.
            await self.keep_model_if_due(order.version)
            step = order.version + 1
            result, reading = await self._step(order)
            self._record(step, order, result)

            # 2. The controller sees the step and decides. The coordinator applies the new knobs, and orders the
            # samplers to load the new weights. This step's broadcast is still to come, so the last one's time is used.
            reading = replace(reading, publish_s=reading.publish_s + self.weight_sync.last_broadcast_s)
            coordinator.stepped(reading, now(), pause_trainer=True)
            await self.weight_sync.send()

            # 3. Do what falls between two steps, and then let the coordinator choose the next batch.
            self.faults.reached(step, self.stop_rule.time_s)
            self._tell_rewards_the_progress(step)
            if step % self.job.eval.every_steps == 0 and not coordinator.stopping:
                self.executor.evaluate(step, self.stop_rule.time_s)
            await self.checkpoint_if_due()
            coordinator.resume_trainer(now())

    async def _step(self, order: Step) -> tuple[StepResult, TrainerReading]:
        """If one group can't fit in the trainer's memory, take the step without it."""
        groups = [group for group in order.groups if not group.replaced]
        suspects = self.prompts.suspects
        while True:
            try:
                batch = self._batch(order, groups)
                result, reading = await self.trainer.step(batch, self.weight_sync.settle, lambda: self._is_last(order))
                had_gradient = result.updated and result.grad_norm > 0
                reading = replace(reading, taught_groups=batch.groups_with_advantage if had_gradient else 0)
                if len(groups) < len(order.groups):  # a model whose groups are all replaced still has an entropy
                    reading = replace(reading, entropy=self._batch(order, order.groups).entropy)
                    reading = reading.diluted(len(groups) / len(order.groups))
                return result, reading
            except SequenceTooLong as error:
                trained = self.executor.coordinator.scheduler.ledger.closed["trained"]
                if not groups or len(suspects.left_out) >= max(FEW_PROMPTS, FEW_PROMPTS_SHARE * trained):
                    raise
                longest = max(groups, key=lambda group: longest_sequence(group.samples))
                groups = [group for group in groups if group is not longest]
                suspects.leave_out(longest.row, str(error))

    def _is_last(self, order: Step) -> bool:
        ends = self.stop_rule.would_end(order.version + 1, order.groups, self.executor.now())
        return ends or self.executor.coordinator.stopping

    def _batch(self, order: Step, groups: list[StoredGroup]) -> Batch:
        return Batch(
            groups=[group.samples for group in groups],
            version=order.version,
            learning_rate=self.job.train.learning_rate * order.learning_rate_scale * self.stop_rule.schedule_scale,
            measure_noise=order.version % self.job.train.noise_every_steps == 0,
            growth=order.growth,
        )

    def _record(self, step: int, order: Step, result: StepResult) -> None:
        if result.refused_updates:
            self.say(f"warning: a gradient of step {step} was not finite, so it was not applied")
        gap = result.on_policy_gap or 0
        if gap > ALARMING_GAP[self.job.model.dtype] and not self._warned_of_gap:
            self._warned_of_gap = True
            has_choice = self.job.cluster.device == "cpu" and self.job.model.dtype != "float32"
            other_dtype = ', or model.dtype = "float32"' if has_choice else ""  # a GPU has no flash attention in it
            self.say(
                f"warning: in step {step}, the sampler's and the trainer's log-probabilities differ by {gap:.2g} a "
                "token for the same weights. They don't compute the same model, so the importance weights are wrong; "
                f"try the other rollout.engine{other_dtype}"
            )
        self._watch_masking(result)
        self.prompts.trained([group.row for group in order.groups])
        self.executor.rows_in_step = []
        if order.version % SAMPLE_EVERY_STEPS == 0:
            self._save_samples(step, order)
        for group in order.groups:
            rewards = [sample.reward for sample in group.samples]
            self.rollouts.add(self.rollouts.chosen(step, self.prompts.dataset, group, rewards))
        self.rollouts.write_if_due()
        self.stop_rule.trained(order.groups, result, self.faults.count, self.prompts)

    def _watch_masking(self, result: StepResult) -> None:
        if result.masked_share is None or self._masked_steps >= MASKED_STEPS:
            return
        self._masked_steps = self._masked_steps + 1 if result.masked_share > MOSTLY_MASKED else 0
        if self._masked_steps == MASKED_STEPS:
            self.say(
                f"warning: the loss has dropped over {MOSTLY_MASKED:.0%} of the tokens for {MASKED_STEPS} steps, "
                "which slows learning. Let the policy set max_staleness, or lower train.staleness_ceiling"
            )

    def _save_samples(self, step: int, order: Step) -> None:
        """Write the best and the worst response to one prompt to `samples.jsonl`."""
        group = next((group for group in order.groups if not group.is_equal), order.groups[0])
        ranked = sorted(range(len(group.samples)), key=lambda index: group.samples[index].reward)
        about = {"step": step, "row": group.row, "prompt": self.prompts.dataset.prompt(group.row)}
        for index in (ranked[-1], ranked[0]):
            record = about | {"response": group.finished[index].text, "reward": group.samples[index].reward}
            if group.played:
                record["messages"] = group.played[index].messages
            self.folder.append("samples", record)

    def _tell_rewards_the_progress(self, step: int) -> None:
        """Update TRL's `trainer_state`. A reward's schedule needs the last step, so estimate it if it isn't set."""
        share = self.stop_rule.share
        last = round(step / share) if step and share else self.job.train.steps or DEFAULT_STEPS
        self.rewards.set_progress(step, last, self.prompts.epochs)
