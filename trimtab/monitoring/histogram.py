"""A Prometheus histogram that takes values with counts. The client library's needs one call for each observation."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString


class Histogram:
    def __init__(self, name: str, help: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._help = help
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, values_and_counts: Iterable[tuple[float, int]]) -> None:
        for value, count in values_and_counts:
            self._counts[bisect_left(self._bounds, value)] += count
            self._sum += value * count

    def family(self) -> HistogramMetricFamily:
        edges = [*map(floatToGoString, self._bounds), "+Inf"]
        buckets = list(zip(edges, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._help, buckets, self._sum)
