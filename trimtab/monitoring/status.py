"""The text of the live view: progress, the slots' roles, the bottleneck, and the controller's decisions."""

import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import copy

from rich.text import Text

from trimtab.monitoring.formatting import duration, summed_gain
from trimtab.monitoring.readings import describe_alarm, values_in_words
from trimtab.records.bottleneck import RECENT_STEPS, bottleneck
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord

LABEL_WIDTH = 12
BAR_WIDTH = 24
CHANGES_SHOWN = 3
QUIET_S = 10
"""After this long without a step, the view shows the time since the last step."""
KNOB_WORDS = {
    "slots": "slots",
    "trainers": "trainers",
    "batch_groups": "batch",
    "max_staleness": "staleness limit",
    "concurrency": "concurrency",
    "episodes": "episodes in flight",
    "learning_rate": "learning rate",
}
GUARD_WORDS = {
    "payback": "the gain forgone so far doesn't cover the cost of a change",
    "undone_recently": "such a move was just undone",
    "bounds": "the policy's pins or bounds forbid it",
    "advise": "the policy only advises",
}


class Status:
    """The live view's state. One thread updates it while another draws, so fields are replaced, never mutated."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._stepped_at = clock()
        self._steps: tuple[StepRecord, ...] = ()
        self._changes: tuple[DecisionRecord, ...] = ()
        self._hold: DecisionRecord | None = None
        self._with_distance: StepRecord | None = None
        """The latest step that measured how far the model has moved. Most steps don't."""

    def step(self, record: StepRecord) -> None:
        self._steps = (*self._steps, record)[-RECENT_STEPS:]
        self._stepped_at = self._clock()
        if record.kl_from_start is not None:
            self._with_distance = record
        elif self._with_distance and self._with_distance.step >= record.step:  # the run has gone back
            self._with_distance = None

    def decision(self, record: DecisionRecord) -> None:
        if record.changes:
            self._changes = (record, *self._changes)[:CHANGES_SHOWN]
            self._hold = None
        elif record.reason != "between_plans":
            self._hold = record

    def lines(self, width: int, ascii_only: bool = False) -> list[Text]:
        """The lines of the view, each at most `width` columns wide."""
        rule, full = ("-", "#") if ascii_only else ("─", "█")
        lines = [Text.assemble((rule * width, "dim"))]
        for label, content in self._rows(full, "." if ascii_only else "░"):
            parts = [content] if isinstance(content, Text) else _wrapped(content, width - LABEL_WIDTH)
            for index, part in enumerate(parts):
                lines.append(Text.assemble((("" if index else label).ljust(LABEL_WIDTH), "bold"), part))
                lines[-1].truncate(width, overflow="crop" if ascii_only else "ellipsis")
        return lines

    def _rows(self, full: str, empty: str) -> Iterator[tuple[str, Text | str]]:
        """Yields each row's label and content. The caller wraps a string, and cuts a `Text` to one line."""
        steps = self._steps
        hold = self._hold
        quiet_s = self._clock() - self._stepped_at
        if not steps:
            yield "starting", f"{duration(quiet_s)} so far; waiting for the first step"
            return
        yield f"step {steps[-1].step}", _progress(steps[-1], full, empty)
        if quiet_s >= QUIET_S:
            yield "", f"the last step ended {duration(quiet_s)} ago"
        yield "slots", _slots(steps[-1], full, empty)
        yield "slot time", _slot_time(steps)
        yield "bottleneck", bottleneck(steps)[1]
        if goodput := _goodput(steps):
            yield "goodput", goodput
        if alarm := describe_alarm(steps[-1]):
            yield "ALARM", alarm
        if gain := _gain(steps[-1]):
            yield "gain", gain
        if learning := _learning(steps[-1]):
            yield "learning", learning
        if distance := self._with_distance:
            yield "moved", f"a KL of {distance.kl_from_start:.2g} nats a token from the start, at step {distance.step}"
        if steps[-1].turns_mean:
            yield "episodes", _episodes(steps[-1])
        if hold:
            yield "holding", _why_holding(hold)
        for index, change in enumerate(self._changes):
            yield "" if index else "changes", Text(f"step {change.step}: {_what_changed(change)}", "cyan")
            if index == 0:
                yield "", f"because {change.evidence}"


def _wrapped(text: str, width: int) -> list[Text]:
    return [Text(line) for line in textwrap.wrap(text, max(width, 20), max_lines=3, placeholder=" ...")]


def _progress(step: StepRecord, full: str, empty: str) -> Text:
    share = step.share
    left_s = step.remaining_s
    times = f"{duration(step.time_s)} in" + ("" if left_s is None else f", about {duration(left_s)} left")
    if share is None:
        return Text(times)
    done = int(BAR_WIDTH * min(share, 1))
    return Text.assemble((full * done, "green"), (empty * (BAR_WIDTH - done), "dim"), f" {min(share, 1):.0%}, {times}")


def _slots(step: StepRecord, full: str, empty: str) -> Text:
    trainers = step.trainers
    samplers = step.samplers
    training = round(BAR_WIDTH * trainers / max(1, trainers + samplers))
    text = Text.assemble((full * training, "magenta"), (empty * (BAR_WIDTH - training), "blue"), " ")
    if not samplers:
        return text.append(f"{trainers} training and sampling in turn")
    text.append(f"{trainers} training", "magenta").append(", ").append(f"{samplers} sampling", "blue")
    if step.wanted_trainers != trainers:
        return text.append(f"; moving to {step.wanted_trainers} training")
    return text.append("; lending" if step.lending else "")


def _slot_time(steps: Sequence[StepRecord]) -> str:
    seconds: Counter[str] = Counter()
    for step in steps:
        seconds.update(step.slot_s)
    shares = [(state, spent / seconds.total()) for state, spent in seconds.most_common() if spent > 0]
    return ", ".join(f"{share:.0%} {state}" for state, share in shares if share > 0.005)


def _goodput(steps: Sequence[StepRecord]) -> str | None:
    """Describes the recent goodput. The mean is weighted by time, or short steps would count for too much."""
    wall_s = measured = predicted = 0.0
    for step in steps:
        if step.measured_goodput and step.predicted_goodput:
            wall_s += step.interval_s
            measured += step.measured_goodput * step.interval_s
            predicted += step.predicted_goodput * step.interval_s
    if not wall_s:
        return None
    return f"{3600 * measured / wall_s:,.1f} noise-free steps an hour, {measured / predicted:.0%} of the prediction"


def _gain(step: StepRecord) -> str | None:
    if step.reward_gain_sum is None or step.reward_gain_sum_error is None:
        return None
    measured = step.reward_gain_steps or 0
    return summed_gain(step.reward_gain_sum, step.reward_gain_sum_error, measured, step.step, step.reward_gain_bridged)


def _learning(step: StepRecord) -> str:
    parts = [step.plateau.upper()] if step.plateau else []
    if step.reward_trend is not None:
        parts.append(f"reward {step.reward_trend:+.2g} a step (give or take {step.reward_trend_error:.1g})")
    if step.entropy is not None:
        parts.append(f"entropy {step.entropy:.2g}")
    if step.kl is not None:
        parts.append(f"KL {step.kl:.2g}")
    if step.masked_share is not None:
        parts.append(f"{step.masked_share:.1%} of tokens masked")
    if step.truncated_share is not None:
        parts.append(f"{step.truncated_share:.1%} truncated")
    if step.cut_off_share:
        parts.append(f"{step.cut_off_share:.0%} of responses reached max_tokens")
    return ", ".join(parts)


def _episodes(step: StepRecord) -> str:
    return (
        f"{step.peak_episodes} of {step.episodes} in flight; "
        f"each has {step.turns_mean:.1f} turns and waits {step.environment_wait_s:.2g} s; "
        f"{step.tool_errors} of {step.tool_calls} tool calls failed"
    ) + (f"; the history forked in {step.forked_share:.0%}" if step.forked_share else "")


def _why_holding(decision: DecisionRecord) -> str:
    if not decision.guard:
        return decision.message or ""
    proposal = copy(decision)
    proposal.after = decision.inputs.get("proposed", decision.after)
    return f"considering {_what_changed(proposal)}, but {GUARD_WORDS.get(decision.guard, decision.guard)}"


def _what_changed(decision: DecisionRecord) -> str:
    words = []
    for knob, (before, after) in decision.changes.items():
        if knob == "lending":
            words.append(f"lending {'on' if after else 'off'}")
        else:
            words.append(f"{KNOB_WORDS[knob]} {' to '.join(values_in_words(before, after))}")
    gain = decision.predicted_gain
    return ", ".join(words) + ("" if gain is None else f" ({gain:+.0%} predicted)")
