"""The sentences that a report opens with: how the run went, what limits it, what was changed, and if that helped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from trimtab.monitoring.formatting import counted, duration
from trimtab.records.bottleneck import RECENT_STEPS, bottleneck
from trimtab.records.decision_record import Setting
from trimtab.report.did_it_help import did_it_help
from trimtab.report.effects import Effect
from trimtab.report.overall import NOTABLE_DRIFT, Overall
from trimtab.report.run import Run
from trimtab.report.scores import held_out_reward, measured_gain, training_reward
from trimtab.report.series import ends
from trimtab.report.words import figure, listed, shortened

LOW_ESS = 0.5
MANY_CUT_OFF = 0.2
MOST_QUOTED = 5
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


def findings_of(run: Run, overall: Overall, effects: Sequence[Effect]) -> list[Finding]:
    topics = {
        "Outcome": _outcome(run),
        "Resumes": _resumes(run),
        "Bottleneck": _bottleneck(run),
        "Controller": _controller(run),
        "Did it help?": did_it_help(run, overall, effects),
        "Watchdog": _watchdog(run),
        "Warnings": _warnings(run),
    }
    return [Finding(topic, text) for topic, sentences in topics.items() if (text := " ".join(sentences))]


def recent_bottleneck(run: Run) -> tuple[str, str]:
    return bottleneck(list(run.steps.latest))


def _outcome(run: Run) -> Iterator[str]:
    span = f"{counted(run.last_step, 'step')} and {duration(run.elapsed_s)}" if run.steps else "no steps"
    collapsed = run.status == "failed" and run.summary and run.summary.collapsed
    ending = "Collapsed after {}." if collapsed else STATUS_SENTENCES.get(run.status, "Ended after {}.")
    if run.status == "finished" and run.evaluations and not run.steps:
        ending = "It evaluated the model, and took {}."
    yield ending.format(span + (" (simulated)" if run.simulated else ""))
    if run.summary and run.summary.ended_by:
        yield f"It ended early, as the watchdog found it {shortened(run.summary.ended_by, 40)}."
    if run.summary and run.summary.error:
        yield f"The error: {shortened(run.summary.error, 400).rstrip('.')}."
    yield from _saved_model(run)
    yield from training_reward(run)
    if not run.has("reward_mean") and (progress := ends(run.column("progress"))):
        yield f"It made {figure(progress[1])} noise-free steps of progress."
    yield from held_out_reward(run)
    yield from measured_gain(run)
    yield from _distance(run)
    lengths = run.column("response_tokens_mean")
    lengths = lengths[lengths > 0]
    if len(lengths):
        few = min(5, max(1, len(lengths) // 4))
        first, last = median(lengths[:few]), median(lengths[-few:])
        if not 1 / NOTABLE_DRIFT < last / first < NOTABLE_DRIFT:
            yield f"Responses {'grew' if last > first else 'shrank'} from {figure(first)} to {figure(last)} tokens."
    if rates := ends(run.column("learning_rate")):
        first_rate, last_rate = (f"{rate:.3g}" for rate in rates)
        if first_rate != last_rate:
            yield f"The learning rate was {first_rate} at the first step, and {last_rate} at the last."


def _distance(run: Run) -> Iterator[str]:
    distances = run.column("kl_from_start")
    if len(measured := np.flatnonzero(np.isfinite(distances))):
        step = int(run.column("step")[measured[-1]])
        opening = "The model moved" if step == run.last_step else f"By step {step}, the model had moved"
        yield f"{opening} {distances[measured[-1]]:.2g} nats a token (KL) from where it began."


def _saved_model(run: Run) -> Iterator[str]:
    if not run.summary or run.summary.model_step is None:
        return
    step = run.summary.model_step
    if (run.column("collapsed")[run.column("step") == step] == 1).any():
        yield f"model/ holds the collapsed weights of step {step}."
    elif step != run.last_step:
        yield f"model/ holds the weights of step {step}{', from before the collapse' if run.summary.collapsed else ''}."


def _resumes(run: Run) -> Iterator[str]:
    changing = [resume for resume in run.resumes if resume.changed]
    if unchanged := len(run.resumes) - len(changing):
        yield f"It was resumed {counted(unchanged, 'time')} with nothing changed."
    if len(changing) > MOST_QUOTED:
        yield f"{len(changing)} resumes changed the job, and these are the last."
    for resume in changing[-MOST_QUOTED:]:
        when = "At a step that wasn't recorded" if resume.step is None else f"At step {resume.step}"
        changes = [_change(key, old, new) for key, (old, new) in resume.changed.items()]
        yield f"{when}, a resume changed {listed(changes)}."
        if not resume.comparable:
            scores = "Held-out scores" if resume.changes_held_out_scores else "Training rewards"
            scores = "Rewards" if resume.changes_held_out_scores and resume.changes_the_reward else scores
            yield f"{scores} from before it are not compared with later ones."


def _change(key: str, old: object, new: object) -> str:
    """A name that isn't a job's key stands for content, such as the reward's code, and its values are hashes."""
    return f"{key} from {_value(old)} to {_value(new)}" if "." in key else f"the {key}"


def _value(value: object) -> str:
    return "unset" if value is None else shortened(str(value), 100)


def _bottleneck(run: Run) -> Iterator[str]:
    if not run.steps:
        return
    code, sentence = recent_bottleneck(run)
    if code == "unknown":
        yield "The step records have no timings, so they can't show what limits the run."
        return
    yield sentence
    if len(run.steps) > RECENT_STEPS:
        early, _ = bottleneck(run.steps.earliest[1:])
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
        last.pop("learning_rate", None)  # a resume or a schedule moves it too, so the outcome gives it
        net = [f"{knob} from {first[knob]} to {end}" for knob, end in last.items() if first.get(knob, end) != end]
        yield f"Overall, it moved {listed(net)}." if net else "Every knob ended where it began."
        if of_the_rate := sum("learning_rate" in change.changes for change in run.changes):
            yield f"It changed the learning rate {counted(of_the_rate, 'time')}."
    elif any(decision.reason == "pinned" for decision in run.decisions):
        yield "It changed nothing: the policy pins every knob."
    else:
        yield "It changed nothing."
    reasons = Counter(change.reason for change in run.changes)
    if reasons["undo"]:
        yield f"It undid {counted(reasons['undo'], 'change')} that had made the run slower."
    if stopped := [each for each in run.holds if each.guard]:
        ((guard, _),) = Counter(each.guard for each in stopped).most_common(1)
        yield f"Guards stopped {counted(len(stopped), 'proposal')}; the most frequent guard was {guard}."


def _watchdog(run: Run) -> Iterator[str]:
    spells = run.steps.spells
    if len(spells) > MOST_QUOTED:
        yield f"It spoke {len(spells)} times, and these are the last."
    for spell in spells[-MOST_QUOTED:]:
        end = "the last step" if spell.last_step == run.last_step else f"step {spell.last_step}"
        cause = f": {shortened(spell.cause, 300)}" if spell.cause else ""
        yield f"{shortened(spell.state, 40).capitalize()} from step {spell.first_step} to {end}{cause}."


def _warnings(run: Run) -> Iterator[str]:
    steps = run.column("step").astype(int)
    yield from (shortened(warning, 600) for warning in run.warnings[:MOST_QUOTED])
    if len(run.warnings) > MOST_QUOTED:
        yield f"The run gave {counted(len(run.warnings) - MOST_QUOTED, 'more warning')}, listed at the page's end."
    if untaught := int((run.column("taught_groups") == 0).sum()):
        yield f"{untaught:,} of the {counted(len(steps), 'step')} trained nothing."
    cut_off = run.column("cut_off_share")[-RECENT_STEPS:]
    cut_off = cut_off[np.isfinite(cut_off)]
    if len(cut_off) and cut_off.mean() > MANY_CUT_OFF:
        yield f"In the last {counted(len(cut_off), 'step')}, {cut_off.mean():.0%} of the responses reached max_tokens."
    collapsed = run.column("collapsed") == 1
    if collapsed.any():
        ending = "had not recovered by the last step" if collapsed[-1] else "later recovered"
        yield f"Training had collapsed by step {steps[collapsed][0]}, and {ending}."
    if run.summary and run.summary.rollbacks:
        yield f"The run undid {counted(run.summary.rollbacks, 'collapse')}, and went on at a lower learning rate."
    if run.faults:
        recovery_s = [fault.recovery_s for fault in run.faults if fault.recovery_s is not None]
        cost = f", and recovery took {duration(sum(recovery_s))}" if recovery_s else ""
        yield f"The run had {counted(len(run.faults), 'fault')}{cost}."
    ess = run.column("ess")
    if low := int((ess < LOW_ESS).sum()):
        worst = int(np.nanargmin(ess))
        yield f"ESS was under {LOW_ESS} in {counted(low, 'step')}, and fell to {ess[worst]:.2f} at step {steps[worst]}."
    ledger = run.summary.groups if run.summary else {}
    if lost := [f"{counted(ledger[fate], 'group')} {fate}" for fate in ("failed", "dropped") if ledger.get(fate)]:
        yield f"The ledger has {listed(lost)}."
    yield from run.notes
