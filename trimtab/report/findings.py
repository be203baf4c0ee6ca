"""The sentences that a report opens with: how the run went, what limits it, what was changed, and if that helped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from trimtab.formatting import counted, duration
from trimtab.monitoring.bottleneck import RECENT_STEPS, bottleneck
from trimtab.report.effects import Effect
from trimtab.report.records import Setting, Step
from trimtab.report.run import Run
from trimtab.report.series import ends, smoothed_reward, window_groups
from trimtab.report.words import figure, listed, percent, shortened, steps_of

LOW_ESS = 0.5
NOTABLE_DRIFT = 1.25
STATUS_SENTENCES = {
    "live": "Still running, after {}.",
    "finished": "Finished after {}.",
    "interrupted": "Interrupted after {}.",
    "failed": "Failed after {}.",
    "crashed": "Crashed after {}: it left no summary, and no driver holds its lock.",
}


class Finding(NamedTuple):
    topic: str
    text: str


def findings_of(run: Run, effects: Sequence[Effect]) -> list[Finding]:
    topics = {
        "Outcome": _outcome(run),
        "Bottleneck": _bottleneck(run),
        "Controller": _controller(run),
        "Did it help?": _help(run, effects),
        "Warnings": _warnings(run),
    }
    return [Finding(topic, text) for topic, sentences in topics.items() if (text := " ".join(sentences))]


def recent_bottleneck(run: Run) -> tuple[str, str]:
    return _bottleneck_of(run.steps[-RECENT_STEPS:])


def _bottleneck_of(steps: Sequence[Step]) -> tuple[str, str]:
    return bottleneck([step.model_dump(exclude_unset=True) for step in steps])


def _outcome(run: Run) -> Iterator[str]:
    span = f"{counted(run.last_step, 'step')} and {duration(run.elapsed_s)}" if run.steps else "no steps"
    yield STATUS_SENTENCES.get(run.status, "Ended after {}.").format(span + (" (simulated)" if run.simulated else ""))
    if run.summary and run.summary.error:
        yield f"The error: {shortened(run.summary.error, 400).rstrip('.')}."
    if reward := ends(smoothed_reward(run, window_groups(run))):
        yield f"Reward {_went(*(f'{each:.3f}' for each in reward))}."
    elif progress := ends(run.column("progress")):
        yield f"It made {figure(progress[1])} noise-free steps of progress."
    if held_out := ends(np.array([each.reward_mean for each in run.evaluations], dtype=float)):
        yield f"On held-out prompts, reward {_went(*(f'{each:.3f}' for each in held_out))}."
    if lengths := [step.response_tokens_mean for step in run.steps if step.response_tokens_mean]:
        few = min(5, max(1, len(lengths) // 4))
        first, last = median(lengths[:few]), median(lengths[-few:])
        if not 1 / NOTABLE_DRIFT < last / first < NOTABLE_DRIFT:
            yield f"Responses {'grew' if last > first else 'shrank'} from {figure(first)} to {figure(last)} tokens."


def _went(first: str, last: str) -> str:
    return f"was {last}" if first == last else f"went from {first} to {last}"


def _bottleneck(run: Run) -> Iterator[str]:
    if not run.steps:
        return
    code, sentence = recent_bottleneck(run)
    if code == "unknown":
        yield "The step records have no timings, so they can't show what limits the run."
        return
    yield sentence
    if len(run.steps) > RECENT_STEPS:
        early, _ = _bottleneck_of(run.steps[1 : RECENT_STEPS + 1])
        moved = len(run.steps) > 2 * RECENT_STEPS and early not in (code, "unknown")
        start = "the roles were in balance" if early == "balanced" else f"the bottleneck was {early.replace('_', ' ')}"
        yield f"That is over the last {RECENT_STEPS} steps{f'; at the start {start}' if moved else ''}."


def _controller(run: Run) -> Iterator[str]:
    if not run.decisions:
        return
    if run.changes:
        moves = f", with {counted(run.role_moves, 'role move')}" if run.role_moves else ""
        yield f"It made {counted(len(run.changes), 'change')}{moves}."
        first: dict[str, Setting] = {}
        last: dict[str, Setting] = {}
        for change in reversed(run.changes):
            first |= change.before
            last = change.after | last
        net = [f"{knob} from {first[knob]} to {end}" for knob, end in last.items() if first.get(knob, end) != end]
        yield f"Overall, it moved {listed(net)}." if net else "Every knob ended where it began."
    elif any(decision.reason == "pinned" for decision in run.decisions):
        yield "It changed nothing: the policy pins every knob."
    else:
        yield "It changed nothing."
    reasons = Counter(change.reason for change in run.changes)
    if reasons["undo"]:
        yield f"It undid {counted(reasons['undo'], 'change')} that lost goodput."
    if stopped := [each for each in run.decisions if each.guard and not each.changed]:
        ((guard, _),) = Counter(each.guard for each in stopped).most_common(1)
        yield f"Guards stopped {counted(len(stopped), 'proposal')}; the most frequent guard was {guard}."


def _help(run: Run, effects: Sequence[Effect]) -> Iterator[str]:
    if not effects:
        return
    measured = [(effect, effect.measured) for effect in effects if effect.measured]
    if not measured:
        yield "The run can't show that: no change has enough comparable steps before and after it."
        return
    verdicts = Counter[str](effect.verdict for effect, _ in measured)
    phrases = {"helped": "showed a gain", "hurt": "showed a loss", "unclear": "stayed within noise or drift"}
    tally = listed([f"{verdicts[key]:,} {phrase}" for key, phrase in phrases.items() if verdicts[key]])
    what = "simulated goodput" if run.simulated else "measured goodput"
    if verdicts["unclear"] == len(measured):
        margin = median((found.high - found.low) / 2 for _, found in measured)
        typical = percent(median(found.gain for _, found in measured))
        yield f"No change moved {what} beyond noise or drift: the median was {typical}, give or take {margin:.0%}."
        yield "To judge the changes together, report this run beside one with --policy static."
        return
    yield f"Of {counted(len(measured), 'comparison')} of {what} before and after, {tally}."
    for verdict, title, pick in (("helped", "gain", max), ("hurt", "loss", min)):
        if clear := [pair for pair in measured if pair[0].verdict == verdict]:
            effect, found = pick(clear, key=lambda pair: pair[1].gain)
            predicted = "" if effect.predicted_gain is None else f", against {percent(effect.predicted_gain)} predicted"
            largest = "largest " if len(clear) > 1 else ""
            yield f"The {largest}{title} was {percent(found.gain)}, at {steps_of(effect.changes)}{predicted}."


def _warnings(run: Run) -> Iterator[str]:
    if collapsed := [step.step for step in run.steps if step.collapsed]:
        ending = "had not recovered by the last step" if run.steps[-1].collapsed else "later recovered"
        yield f"Training had collapsed by step {collapsed[0]}, and {ending}."
    if run.summary and run.summary.rollbacks:
        yield f"The run undid {counted(run.summary.rollbacks, 'collapse')}, and went on at a lower learning rate."
    if run.faults:
        recovery_s = [fault.recovery_s for fault in run.faults if fault.recovery_s is not None]
        cost = f", and recovery took {duration(sum(recovery_s))}" if recovery_s else ""
        yield f"The run had {counted(len(run.faults), 'fault')}{cost}."
    if low := [(step.ess, step.step) for step in run.steps if step.ess is not None and step.ess < LOW_ESS]:
        ess, step = min(low)
        yield f"ESS was under {LOW_ESS} in {counted(len(low), 'step')}, and fell to {ess:.2f} at step {step}."
    ledger = run.summary.groups if run.summary else {}
    if lost := [f"{counted(ledger[fate], 'group')} {fate}" for fate in ("failed", "dropped") if ledger.get(fate)]:
        yield f"The ledger has {listed(lost)}."
    yield from run.notes
