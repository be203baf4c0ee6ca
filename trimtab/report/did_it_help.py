"""Puts the answer to "did it help?" into sentences, for the report and for a run's closing lines."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from controller.judge import Measurement
from trimtab.monitoring.formatting import counted
from trimtab.report.effects import Effect, effects_of
from trimtab.report.overall import Overall, overall_of
from trimtab.report.run import Run, load_run
from trimtab.report.words import listed, steps_of

CHANGES_NAMED = 3
ANSWERS = {"helped": "Yes. ", "hurt": "No. ", "unclear": "It can't tell. "}


def answer_for(folder: Path) -> list[str]:
    run = load_run(folder, folder.name)
    effects = effects_of(run)
    return list(did_it_help(run, overall_of(run, effects), effects))


def did_it_help(run: Run, overall: Overall, effects: Sequence[Effect]) -> Iterator[str]:
    if not run.decisions:
        return
    if not run.changes:
        yield "No setting changed, so there is no gain to claim."
        return
    yield from _whole_run(overall)
    for effect in _most_telling(effects):
        yield _one_change(effect)
    yield from _tally(effects)


def _whole_run(overall: Overall) -> Iterator[str]:
    pace = overall.pace
    if overall.learning_settings:
        yield f"It can't tell whether the run learnt faster: {overall.why_not}."
    if pace is None:
        opening = "Nor can it tell the pace" if overall.learning_settings else "It can't tell"
        yield f"{opening}: {overall.doubt}."
        return
    opening = "" if overall.learning_settings else ANSWERS[pace.verdict]
    doubt = f", which is unclear because {overall.doubt}" if pace.verdict == "unclear" else ""
    yield f"{opening}The whole run did its work {_times(pace)} as fast as its starting settings would have{doubt}."


def _most_telling(effects: Sequence[Effect]) -> list[Effect]:
    """The role moves that were timed, whatever they showed, and then the largest effects that were clear."""
    moves = [each for each in effects if each.pace and _trainers(each)]
    clear = [each for each in effects if _size(each) and not (each.pace and _trainers(each))]
    chosen = [*sorted(moves, key=_size, reverse=True), *sorted(clear, key=_size, reverse=True)][:CHANGES_NAMED]
    return sorted(chosen, key=lambda effect: effect.changes[0].step)


def _size(effect: Effect) -> float:
    """The largest change that its intervals make sure of, up or down."""
    clear = [found for found in (effect.pace, effect.gain) if found and found.verdict != "unclear"]
    return max((min(abs(found.low), abs(found.high)) for found in clear), default=0.0)


def _trainers(effect: Effect) -> list[tuple[int, int]]:
    return [change.changes["trainers"] for change in effect.changes if "trainers" in change.changes]


def _one_change(effect: Effect) -> str:
    settings = list(dict.fromkeys(setting for change in effect.changes for setting in change.changes))
    when = steps_of(effect.changes)
    what = f"The change of {listed(settings)} at {when}"
    if moves := _trainers(effect):
        settings.remove("trainers")
        company = f", with a change of {listed(settings)}," if settings else ""
        what = f"The role move from {counted(moves[0][0], 'trainer')} to {moves[-1][1]} at {when}{company}"
    results = [f"the pace {_times(effect.pace)}"] if effect.pace else []
    if effect.gain and effect.gain.verdict != "unclear":  # an unclear one is too wide to be worth a sentence
        results.append(f"the gain a second {_times(effect.gain)}")
    return f"{what} made {listed(results)} what it was."


def _tally(effects: Sequence[Effect]) -> Iterator[str]:
    verdicts = Counter[str](effect.verdict for effect in effects)
    if len(effects) < 2 or not (verdicts["helped"] or verdicts["hurt"]):
        return
    phrases = {"helped": "helped", "hurt": "hurt", "unclear": "stayed unclear", "unmeasured": "went unmeasured"}
    tally = [f"{verdicts[verdict]:,} {phrase}" for verdict, phrase in phrases.items() if verdicts[verdict]]
    yield f"Of {counted(len(effects), 'change')}, with close ones counted as one, {listed(tally)}."


def _times(found: Measurement) -> str:
    return f"{1 + found.gain:.2f} times ({1 + found.low:.2f} to {1 + found.high:.2f})"
