"""Makes the records of a step and of its decision, from what the controller saw and answered."""

from statistics import fmean

from controller.decision import Decision
from controller.observation import Observation
from controller.section import LARGEST
from controller.state import State
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord


def step_record(observation: Observation, state: State, learning_rate: float, share: float | None) -> StepRecord:
    """`share` is how much of the run is done."""
    knobs = observation.knobs
    batch = observation.batch
    trainer = observation.trainer
    rollouts = sum(map(len, batch.response_tokens))
    record = StepRecord(
        step=observation.step,
        time_s=observation.time_s,
        interval_s=observation.interval_s,
        share=share,
        remaining_s=observation.remaining_s,
        trainers=observation.trainer_ranks,
        batch_groups=knobs.batch_groups,
        max_staleness=knobs.max_staleness,
        concurrency=knobs.concurrency,
        lending=knobs.lending,
        samplers=observation.limits.slots - observation.trainer_ranks,
        wanted_trainers=knobs.trainers,
        learning_rate=learning_rate,
        schedule_scale=observation.schedule_scale,
        groups=batch.groups,
        skipped_groups=batch.skipped_groups,
        taught_groups=trainer.taught_groups,
        prompt_tokens_mean=batch.prompt_tokens_mean,
        response_tokens_mean=batch.response_tokens_mean,
        response_tokens=batch.response_tokens if rollouts else [],
        cut_off_share=_cut_off_share(observation),
        staleness_mean=batch.staleness_mean,
        staleness_max=batch.staleness_max,
        staleness_counts=batch.staleness_counts,
        deadline_wait_s=observation.deadline_wait_s,
        reward_gain=trainer.reward_gain,
        reward_gain_error=trainer.reward_gain_error,
        drift_loss=trainer.drift_loss,
        ess=trainer.ess,
        sequence_ess=trainer.sequence_ess,
        ess_by_lag=trainer.ess_by_lag,
        entropy=trainer.entropy,
        kl=trainer.kl,
        kl_by_lag=trainer.kl_by_lag,
        kl_from_start=trainer.kl_from_start,
        masked_share=trainer.masked_share,
        truncated_share=trainer.truncated_share,
        noise_signal=trainer.noise_signal,
        noise_variance=trainer.noise_variance,
        computed_tokens=trainer.computed_tokens,
        train_s=trainer.train_s,
        publish_s=trainer.publish_s,
        load_s=observation.samplers.load_s,
        reward_s=batch.reward_s,
        scoring_s=batch.scoring_s,
        reward_workers=observation.limits.reward_workers,
        lent=observation.lent,
        moved=observation.moved,
        move_s=observation.move_s,
        slot_s=observation.slot_s,
        decode=observation.samplers.decode,
        kv_capacity_tokens=observation.limits.kv_capacity_tokens,
        **observation.tally,
    )
    if trainer.update_kl is not None:
        record.update_kl = trainer.update_kl, trainer.update_kl_floor
    _add_estimates(record, state)
    _add_episodes(record, observation)
    return record


def decision_record(observation: Observation, decision: Decision, job_learning_rate: float) -> DecisionRecord:
    before = decision.before._asdict()
    after = decision.after._asdict()
    if observation.episodes:
        before["episodes"] = observation.episodes
        after["episodes"] = decision.episodes or observation.episodes
    if decision.slots:
        before["slots"] = observation.limits.slots
        after["slots"] = decision.slots
    change = decision.rate_change
    if change:
        change = change._replace(before=change.before * job_learning_rate, after=change.after * job_learning_rate)
    return DecisionRecord(
        step=decision.step,
        reason=decision.reason,
        message=decision.message,
        before=before,
        after=after,
        learning_rate_scale=decision.learning_rate_scale,
        predicted_gain=decision.predicted_gain,
        guard=decision.guard,
        inputs=decision.inputs,
        rate_change=change,
        check=decision.check,
        warning=decision.warning,
        roll_back_to=decision.roll_back_to,
    )


def _cut_off_share(observation: Observation) -> float | None:
    """Lengths can't show it for episodes, which also end when an observation doesn't fit, nor without a limit."""
    lengths = [length for group in observation.batch.response_tokens for length in group]
    max_tokens = observation.limits.max_tokens
    if not lengths or observation.batch.episodes or max_tokens >= LARGEST:
        return None
    return fmean(length >= max_tokens for length in lengths)


def _add_estimates(record: StepRecord, state: State) -> None:
    noise = state.signals.learning.measured_noise()
    record.noise_scale_groups = noise.groups if noise else None
    record.noise_is_lower_bound = noise.is_lower_bound if noise else None
    record.noise_low_groups = noise.low if noise else None
    record.noise_high_groups = noise.high if noise and not noise.is_lower_bound else None
    health = state.signals.health
    record.reward_trend, record.reward_trend_error = health.reward.trend() or (None, None)
    record.collapsed = bool(health.collapse) if health.reward.samples else None
    record.alarm = health.alarm
    record.alarm_cause = health.alarm_cause
    record.plateau = health.plateau
    record.rollbacks = state.rollbacks
    gains = state.signals.gain_sum
    record.reward_gain_sum, record.reward_gain_sum_error = gains.whole or (None, None)
    record.reward_gain_steps = gains.steps
    record.reward_gain_bridged = gains.bridge.gain if gains.whole and gains.bridge.steps else None


def _add_episodes(record: StepRecord, observation: Observation) -> None:
    episodes = [episode for group in observation.batch.episodes for episode in group]
    if not episodes:
        return
    record.episodes = observation.episodes
    record.max_episodes = observation.limits.max_episodes
    record.peak_episodes = observation.peak_episodes
    record.episode_limit_s = observation.episode_limit_s
    record.turns_mean = fmean(episode.turns for episode in episodes)
    record.turns_max = max(episode.turns for episode in episodes)
    record.observation_tokens_mean = fmean(episode.observation_tokens for episode in episodes)
    record.environment_wait_s = fmean(sum(episode.waits_s) for episode in episodes)
    record.environment_wait_max_s = max(sum(episode.waits_s) for episode in episodes)
    record.call_waits_s = [round(seconds, 3) for episode in episodes for seconds in episode.calls_s]
    record.tool_calls = sum(episode.tool_calls for episode in episodes)
    record.tool_errors = sum(episode.tool_errors for episode in episodes)
