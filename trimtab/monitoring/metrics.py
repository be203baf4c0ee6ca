"""Turns a run's records into Prometheus metrics.

A scrape sees only whole steps, so the ledger balances in every scrape. A gauge is absent until its first reading, and
then keeps its latest value, unless it is a measured gain. Counters count this process's work, and never decrease.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from controller.knobs import KNOBS
from trimtab import __version__
from trimtab.monitoring.catalogue import ENVIRONMENT_GAUGES, GAUGES, NAMED_BY_THE_JOB, NEVER_HELD, SUMS, TOTALS, Family
from trimtab.monitoring.histogram import Histogram
from trimtab.monitoring.readings import ALARMS, readings
from trimtab.records.bottleneck import CODES, RECENT_STEPS, bottleneck
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord

STEP_BOUNDS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1200, 3600)
DECODE_BOUNDS_S = (0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
CALL_BOUNDS_S = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
LENGTH_BOUNDS_TOKENS = tuple(2**power for power in range(1, 18))
STALENESS_BOUNDS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32)
SETTINGS = (*KNOBS, "episodes", "slots", "learning_rate")

Kind = type[CounterMetricFamily] | type[GaugeMetricFamily]


class Metrics:
    """Listens to a run's steps and decisions, and serves as a Prometheus collector."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.run = ""
        self._clock = clock
        self._lock = threading.Lock()
        self._started_at = clock()
        self._stepped_at: float | None = None
        self._recent: deque[StepRecord] = deque(maxlen=RECENT_STEPS)
        self._latest: dict[str, float] = {}
        # Counters start at 0. If they were absent, PromQL's `increase` would miss their first step.
        self._sums = dict.fromkeys(_sources(SUMS), 0.0)
        self._totals = dict.fromkeys(_sources(TOTALS), 0.0)
        self._steps = 0
        self._alarm_began: StepRecord | None = None
        """The step in which the alarm last changed. Later causes have fresh figures, and each would be a new series."""
        self._decisions: Counter[tuple[str, ...]] = Counter()
        self._guarded: Counter[tuple[str, ...]] = Counter({("payback",): 0})  # so that the series is never absent
        self._changes: Counter[tuple[str, ...]] = Counter(dict.fromkeys(product(SETTINGS, ("up", "down")), 0))
        self._durations = Histogram("trimtab_step_duration_seconds", "The time between two steps", STEP_BOUNDS_S)
        self._decode = Histogram(
            "trimtab_decode_latency_seconds", "Engine step times, averaged by batch size", DECODE_BOUNDS_S
        )
        self._lengths = Histogram("trimtab_response_length_tokens", "Trained response lengths", LENGTH_BOUNDS_TOKENS)
        self._staleness = Histogram("trimtab_staleness_versions", "Groups trained on, by lag", STALENESS_BOUNDS)
        self._calls = Histogram("trimtab_environment_call_seconds", "The waits between two turns", CALL_BOUNDS_S)

    def step(self, record: StepRecord) -> None:
        found = readings(record)
        with self._lock:
            self._count(found)
            for name in NEVER_HELD:
                self._latest.pop(name, None)
            self._latest |= found
            self._steps += 1
            self._stepped_at = self._clock()
            self._observe(record, found)
            self._recent.append(record)
            if not self._alarm_began or self._alarm_began.alarm != record.alarm:
                self._alarm_began = record

    def decision(self, record: DecisionRecord) -> None:
        changes = record.changes
        with self._lock:
            self._decisions[record.reason, "changed" if changes else "held"] += 1
            if record.guard:
                self._guarded[record.guard,] += 1
            self._changes.update((knob, "up" if new > old else "down") for knob, (old, new) in changes.items())

    def collect(self) -> list[Metric]:
        with self._lock:
            families = [*self._catalogued(), *self._named_by_the_job(), *self._of_the_run(), *self._of_the_controller()]
            histograms = self._durations, self._decode, self._lengths, self._staleness, self._calls
            families += [each.family() for each in histograms]
            families.append(self._alarm())
            recent = list(self._recent)
        code, _ = bottleneck(recent)
        causes: dict[tuple[str, ...], float] = {(cause,): cause == code for cause in CODES}
        families.append(_family(GaugeMetricFamily, "bottleneck", "1 for what limits the run now", ["cause"], causes))
        return [family for family in families if family.samples]

    def _count(self, found: dict[str, float]) -> None:
        for key in self._sums.keys() & found.keys():
            self._sums[key] += max(0.0, found[key])
        for key in self._totals.keys() & found.keys():
            # A resumed run's first totals are an earlier process's work, and would show as a burst.
            before = self._latest.get(key, 0.0 if self._steps or found.get("step") == 1 else found[key])
            self._totals[key] += max(0.0, found[key] - before)

    def _observe(self, record: StepRecord, found: dict[str, float]) -> None:
        if "interval_s" in found:
            self._durations.add([(record.interval_s, 1)])
        self._decode.add((pool.seconds / pool.steps, pool.steps) for pool in record.decode if pool.steps)
        if record.has("response_tokens"):
            self._lengths.add((length, 1) for group in record.response_tokens for length in group)
        self._staleness.add(enumerate(record.staleness_counts))
        self._calls.add((seconds, 1) for seconds in record.call_waits_s)

    def _catalogued(self) -> Iterator[Metric]:
        yield from (_filled(GaugeMetricFamily, family, self._latest) for family in GAUGES + ENVIRONMENT_GAUGES)
        yield from (_filled(CounterMetricFamily, family, self._sums) for family in SUMS)
        yield from (_filled(CounterMetricFamily, family, self._totals) for family in TOTALS)

    def _named_by_the_job(self) -> Iterator[Metric]:
        for name, prefix, help in NAMED_BY_THE_JOB:
            values: dict[tuple[str, ...], float] = {
                (key.removeprefix(prefix),): value for key, value in self._latest.items() if key.startswith(prefix)
            }
            yield _family(GaugeMetricFamily, name, help, ["name"], values)

    def _of_the_run(self) -> Iterator[Metric]:
        names: dict[tuple[str, ...], float] = {(self.run, __version__): 1} if self.run else {}
        yield _family(GaugeMetricFamily, "run_info", "The run folder's name and the release", ["run", "version"], names)
        yield GaugeMetricFamily("trimtab_start_time_seconds", "When the run started, in Unix time", self._started_at)
        yield GaugeMetricFamily("trimtab_last_step_timestamp_seconds", "When the last step ended", self._stepped_at)
        yield CounterMetricFamily("trimtab_steps_total", "Steps taken, with those redone after a recovery", self._steps)

    def _alarm(self) -> Metric:
        levels: dict[tuple[str, ...], float] = {}
        for level in ALARMS:
            raised = self._latest.get(f"alarm/{level}")
            if raised is not None:
                cause = self._alarm_began.alarm_cause if raised and self._alarm_began else None
                levels[level, cause or ""] = raised
        return _family(GaugeMetricFamily, "alarm", "1 while the watchdog's alarm lasts", ["level", "cause"], levels)

    def _of_the_controller(self) -> Iterator[Metric]:
        for name, help, labels, counts in (
            ("decisions_total", "Decisions, and whether they changed a knob", ["reason", "outcome"], self._decisions),
            ("guarded_decisions_total", "Proposals that a guard stopped or reduced", ["guard"], self._guarded),
            ("knob_changes_total", "Changes of each knob", ["knob", "direction"], self._changes),
        ):
            yield _family(CounterMetricFamily, name, help, labels, counts)


def _sources(families: Iterable[Family]) -> list[str]:
    return [reading for family in families for reading in family.sources.values()]


def _filled(kind: Kind, family: Family, values: Mapping[str, float]) -> Metric:
    known: dict[tuple[str, ...], float] = {(at,): values[key] for at, key in family.sources.items() if key in values}
    return _family(kind, family.name, family.help, [family.label] if family.label else [], known)


def _family(kind: Kind, name: str, help: str, labels: list[str], values: Mapping[tuple[str, ...], float]) -> Metric:
    family = kind(f"trimtab_{name}", help, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family
