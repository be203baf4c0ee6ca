"""Builds a report from the engines' readings. Engines that serve one model are assumed alike, and pooled."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from statistics import fmean

from trimtab.advise.advice import Advice, Report
from trimtab.advise.engines.curve import Fit, fit
from trimtab.advise.engines.history import History, increase, kv_tokens, points, restarted
from trimtab.advise.engines.scrape import Reading
from trimtab.monitoring.formatting import counted

KV_FULL = 0.9
IDLE_SHARE = 0.2
UNEVEN_RATIO = 2.0
MAX_GROWTH = 2.0
"""Advice never raises an engine's load by more than this factor."""
WORTH_A_CHANGE = 1.05


@dataclass(frozen=True)
class Load:
    """The load on a model's engines. `running` to `context_tokens` are means for one engine while it had requests."""

    model: str
    engines: int
    running: float
    waiting: float
    kv_share: float | None
    context_tokens: float | None
    idle_share: float
    """The share of readings in which an engine had no request."""
    latency_ms: float | None
    preemptions: float
    restarts: int


def diagnose_engines(history: History, unknown: Sequence[str] = ()) -> Report:
    advice: list[Advice] = []
    findings = []
    gaps = list(unknown)
    models = []
    for model in sorted({engine.model for engine in history.engines}):
        engines = [list(readings) for engine, readings in history.engines.items() if engine.model == model]
        load = _load(model, engines)
        curve = fit([point for readings in engines for point in points(readings)])
        findings += _findings(load)
        if load.running:
            advice += filter(None, [_idle(load), _uneven(engines), _concurrency(load, curve)])
        gaps += _unknown(load, curve, watched=max(map(len, engines)) > 1)
        models.append(asdict(load) | {"curve": curve.as_result() if curve else None})
    gaps.append("The job's bottleneck: vLLM's metrics don't show the trainer. Its log does.")
    return Report("vllm", findings, advice, gaps, details={"models": models})


def _load(model: str, engines: list[list[Reading]]) -> Load:
    readings = [reading for each in engines for reading in each]
    busy = [reading for reading in readings if reading.running or reading.waiting]
    token_gaps = sum(increase(each, "token_gaps") for each in engines)
    token_gaps_s = sum(increase(each, "token_gaps_s") for each in engines)
    running = _mean(reading.running for reading in busy)
    cached_tokens = _mean(map(kv_tokens, busy))
    return Load(
        model,
        len(engines),
        running=running or 0.0,
        waiting=_mean(reading.waiting for reading in busy) or 0.0,
        kv_share=_mean(reading.kv_share for reading in busy),
        context_tokens=cached_tokens / running if running and cached_tokens is not None else None,
        idle_share=1 - len(busy) / len(readings),
        latency_ms=1e3 * token_gaps_s / token_gaps if token_gaps else None,
        preemptions=sum(increase(each, "preemptions") for each in engines),
        restarts=sum(restarted(*window) for each in engines for window in pairwise(each)),
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _findings(load: Load) -> list[str]:
    name = f"{load.model!r} ({counted(load.engines, 'engine')})"
    if load.idle_share < 1:
        cache = "" if load.kv_share is None else f", with {load.kv_share:.0%} of its KV cache in use"
        findings = [f"{name}: a busy engine has {load.running:.1f} running and {load.waiting:.1f} waiting{cache}."]
    elif load.latency_ms is None:
        findings = [f"{name} has no load: no request is running or waiting."]
    else:
        findings = [f"{name} has almost no load: its requests came and went between scrapes."]
    if load.latency_ms is not None:
        findings.append(f"A token takes {load.latency_ms:.3g} ms on average.")
    if load.restarts:
        findings.append(f"Intervals left out because an engine's counters were reset: {load.restarts}.")
    return findings


def _unknown(load: Load, curve: Fit | None, watched: bool) -> list[str]:
    if curve and load.context_tokens is None:
        return [f"How latency grows with context for {load.model!r}: the KV cache's size isn't exposed."]
    if curve:
        return []
    reason = "one scrape can't show it; give the server's URL"
    if watched:
        reason = "fitting it needs several different steady loads; watch for longer, with --seconds or --follow"
    return [f"The latency curve of {load.model!r}: {reason}."]


def _idle(load: Load) -> Advice | None:
    if load.idle_share < IDLE_SHARE:
        return None
    why = f"The engines had no request in {load.idle_share:.0%} of the scrapes, so something else limits the job."
    return Advice("idle_engines", "Don't add engines. Run `trimtab advise` on the trainer's log.", (), why)


def _uneven(engines: list[list[Reading]]) -> Advice | None:
    loads = [fmean((reading.running or 0) + (reading.waiting or 0) for reading in each) for each in engines]
    if max(loads) <= UNEVEN_RATIO * min(loads) + 1:
        return None
    why = f"The busiest engine has {max(loads):.1f} requests on average, and the least busy {min(loads):.1f}."
    return Advice("uneven_load", "Route each request to the engine that has the fewest.", (), why)


def _concurrency(load: Load, curve: Fit | None) -> Advice | None:
    if load.preemptions or (load.kv_share or 0) >= KV_FULL:
        return _cache_is_full(load)
    if load.kv_share is None:
        return None
    queued = load.waiting >= 1
    room = min(MAX_GROWTH, KV_FULL / load.kv_share) if load.kv_share else MAX_GROWTH
    most = room * load.running
    wanted = round(min(most, load.running + load.waiting) if queued else most)
    gain = wanted / load.running
    context = load.context_tokens or 0.0
    speedup = curve.tokens_per_s(wanted, context) / curve.tokens_per_s(load.running, context) if curve else None
    if (speedup or gain) < WORTH_A_CHANGE:
        return None
    why = "The KV cache has room at the current lengths. The gain is in a busy engine's tokens a second."
    if curve and wanted > curve.most_sequences:
        why += f" It extrapolates: the highest steady load seen was {curve.most_sequences:.0f}."
    if queued:
        change = f"Let each engine run {wanted} requests at once, since they queue."
        return Advice("raise_max_num_seqs", change, (f"--max-num-seqs: {wanted} or more",), why, speedup, gain)
    change = f"Keep about {wanted} requests in flight on each engine."
    return Advice("send_more_requests", change, (), why, speedup, gain)


def _cache_is_full(load: Load) -> Advice:
    why = f"The cache is {load.kv_share:.0%} full." if load.kv_share is not None else "The cache fills up."
    if load.preemptions:
        why = f"The cache ran out {load.preemptions:.0f} times, and each time a request had to recompute its context."
    settings = ("raise --gpu-memory-utilization", f"or lower --max-num-seqs below {load.running:.0f}")
    return Advice("kv_cache_full", "Give the KV cache more memory, or fewer requests.", settings, why)
