"""The learner of a scenario that names a job. It draws the job's prompts, and trains its model as a live run does."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from controller.observation import Observation, TrainerReading
from trainer.batch import Batch
from trimtab.config.user_code.errors import PromptTooLong
from trimtab.live.checkpoints.progress import at_the_start
from trimtab.live.live_control import with_skipped_prompts
from trimtab.live.prompts.order import Position, PromptOrder
from trimtab.live.prompts.suspects import Suspects
from trimtab.live.scoring import Scoring
from trimtab.live.stop_rule import LiveStopRule
from trimtab.preflight.checks import CheckedJob
from trimtab.proving.model import Model
from trimtab.proving.sampling import Play, Sampling
from trimtab.proving.scoreboard import Scoreboard
from trimtab.proving.user_code import UserCode
from trimtab.records.step_record import StepRecord
from trimtab.records.trainer_reading import reading_of
from trimtab.scheduling.ledger import Ticket
from trimtab.simulation.conditions import conditions_at
from trimtab.simulation.learner import Learner
from trimtab.simulation.scenario import ProvingScenario


class JobLearner(Learner):
    def __init__(
        self,
        scenario: ProvingScenario,
        seed: int,
        checked: CheckedJob,
        model: Model,
        code: UserCode,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(scenario, seed)
        job = self._job = checked.job
        self.model = model
        self._scoring = Scoring(code.pool, checked.train, job, say)
        self.sampling = Sampling(checked, model.engine, code, checked.train, self._scoring.score)
        self.scoreboard = Scoreboard(checked, model.engine, code, self._scoring)
        self._order = PromptOrder(
            checked.train,
            job.train.seed,
            job.data.shuffle,
            Position(),
            Suspects((), say),
            [source.weight for source in job.data.mix or () if source.weight],
            job.data.skip_equal_prompts,
        )
        self._rule = LiveStopRule(job, at_the_start(checked), checked.max_groups)
        self.schedule_scale = self._rule.schedule_scale
        self._plays: dict[int, Play] = {}
        self._rate = 0.0  # of the latest step

    @property
    def passed_over(self) -> int | None:
        """How many turns of prompts were skipped, if the job skips any."""
        return self._order.passed_over if self._job.data.skip_equal_prompts else None

    def start_group(self, group_id: int) -> Play:
        play = self.sampling.start(group_id, *self._order.take(), self._job.rollout.group_size)
        self._plays[group_id] = play
        return play

    def restart(self, group_ids: Iterable[int]) -> None:
        """Forget these groups, which are all that are being sampled, and take their prompts again next."""
        plays = [self._plays.pop(group_id) for group_id in group_ids]
        self.sampling.drop(plays)
        for play in plays:
            self._order.again(play.group.row)

    def fail(self, group_id: int) -> None:
        play = self._plays.pop(group_id)
        row = play.group.row
        assert play.error
        if isinstance(play.error, PromptTooLong):
            self._order.leave_out_as_too_long(row)
        elif self._order.failed(row) == 1:
            self._scoring.count_failure(row, play.error)
        if self._scoring.gave_up:
            raise self._scoring.gave_up

    def plan_step(
        self, tickets: list[Ticket], version: int, trainers: int, rate_scale: float, growth: float
    ) -> tuple[float, Callable[[], TrainerReading]]:
        """Return how long a step takes on the simulated trainer, and a function that really takes it."""
        tokens, train_s = self._work([ticket.outcome for ticket in tickets if ticket.outcome], trainers)
        publish_s = self.conditions.costs.publish_s * self.jitter()

        def take_step() -> TrainerReading:
            groups = [self._plays.pop(ticket.id).group for ticket in tickets]
            self._rate = self.learning_rate * rate_scale * self.schedule_scale
            batch = Batch(
                groups=[group.samples for group in groups if not group.replaced],
                version=version,
                learning_rate=self._rate,
                measure_noise=version % self._job.train.noise_every_steps == 0,
                growth=growth,
            )
            result = self.model.step(batch)
            for group in groups:
                self._order.scored(group.row)
            self._rule.trained(groups, result, 0, self._order)
            entropy = replace(batch, groups=[group.samples for group in groups]).entropy
            reading = reading_of(replace(result, computed_tokens=tokens), entropy, train_s, publish_s)
            had_gradient = result.updated and result.grad_norm > 0
            reading = reading.diluted(len(batch.groups) / len(groups))
            taught_groups = batch.groups_with_advantage if had_gradient else 0
            return replace(reading, taught_groups=taught_groups, kl_from_start=self.model.kl_from_start(batch))

        return train_s + publish_s, take_step

    def completed(self, observation: Observation) -> Observation:
        """Add what a live run's controller is told about how the prompts were drawn, and of the job's evaluations."""
        in_file_order = not self._job.data.shuffle
        observation = with_skipped_prompts(observation, self._rule.stand_ins, in_file_order)
        settings = self._job.eval
        if "every_steps" not in settings.model_fields_set or observation.step % settings.every_steps:
            return observation
        reward, error = self.scoreboard.evaluate_for_the_job(observation.step)
        return replace(observation, held_out_reward=reward, held_out_error=error)

    def account(self, observation: Observation) -> None:
        self._rule.account(observation)
        self.share = share = self._rule.share or 0.0
        self.schedule_scale = self._rule.schedule_scale
        self.scoreboard.count(observation, self._rate)
        if self._scenario.event:
            self.conditions = conditions_at(self._scenario, share)
        self._scoring.pool.set_progress(observation.step, round(observation.step / share), self._order.epochs)

    def add_to(self, record: StepRecord) -> None:
        self._rule.add_to(record)
        record.held_out_reward = self.scoreboard.points[-1].reward
