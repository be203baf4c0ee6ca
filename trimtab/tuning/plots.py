"""Ranks the keys of a search by how much they mattered, and draws that with Optuna's own plots."""

import warnings
from pathlib import Path

import optuna
from optuna import visualization
from optuna.trial import FrozenTrial, TrialState

from trimtab.errors import InputError
from trimtab.records.files import keep_copy, write_whole
from trimtab.tuning.space import Range

FEWEST_TRIALS = 4
SLICED_KEYS = 5
HEADING = '<!doctype html><meta charset="utf-8"><title>trimtab tune</title>\n'


def importances(study: optuna.Study) -> dict[str, float]:
    """Each searched key's share of what sets the best trials apart. It is empty while there are too few trials."""
    trials = _whole(study)
    keys = dict.fromkeys(key for trial in trials for key in trial.params)
    varied = [key for key in keys if len({trial.params[key] for trial in trials if key in trial.params}) > 2]
    if not varied:
        return {}
    comparable = _comparable(study, varied)
    if len(comparable.trials) < FEWEST_TRIALS:
        return {}
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
        found = optuna.importance.get_param_importances(comparable, evaluator=evaluator)
    return {key: float(share) for key, share in found.items()}


def _whole(study: optuna.Study) -> list[FrozenTrial]:
    """A pruned trial's score is from fewer seeds or less time, so it can't be compared with these trials'."""
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


def _comparable(study: optuna.Study, keys: list[str]) -> optuna.Study:
    """A study of the whole trials that have all these keys, each with one range.

    The ranges of the starting values follow the warm start, so they change when a study is continued.
    """
    trials = [trial for trial in _whole(study) if trial.params.keys() >= set(keys)]
    comparable = optuna.create_study(direction="maximize")
    ranges = {key: Range.of(key, *_ends(trials, key)).distribution for key in keys if trials}
    for trial in trials:
        params = {key: trial.params[key] for key in keys}
        comparable.add_trial(optuna.trial.create_trial(params=params, distributions=dict(ranges), value=trial.value))
    return comparable


def _ends(trials: list[FrozenTrial], key: str) -> tuple[float, float]:
    ranges = [vars(trial.distributions[key]) for trial in trials]
    return min(each["low"] for each in ranges), max(each["high"] for each in ranges)


def write_plots(page: Path, study: optuna.Study, shares: dict[str, float], score_name: str) -> None:
    """Writes one page that needs no network."""
    from plotly import graph_objects  # type: ignore[import-untyped]

    keys = list(shares)
    name = f"Gain in {score_name}"
    bars = graph_objects.Figure(graph_objects.Bar(x=list(shares.values())[::-1], y=keys[::-1], orientation="h"))
    bars.update_layout(title="What mattered", xaxis_tickformat=".0%", height=max(300, 150 + 22 * len(keys)))
    slices = visualization.plot_slice(_comparable(study, keys), keys[:SLICED_KEYS], target_name=name)
    slices.update_layout(title="The gain against the keys that mattered most")
    history = visualization.plot_optimization_history(study, target_name=name)
    history.update_layout(title="The trials that ran to their end")
    figures = (bars, slices, history)
    parts = [
        figure.to_html(full_html=False, include_plotlyjs=figure is bars, default_height="450px") for figure in figures
    ]
    try:
        if page.exists() and not page.read_bytes().startswith(HEADING.encode()):
            keep_copy(page)
        write_whole(page, (HEADING + "\n".join(parts)).encode())
    except OSError as error:
        raise InputError(f"can't write {page}: {error.strerror}") from error
