"""Parses one scrape of a vLLM server, under either the current or the older metric names."""

import re
from dataclasses import dataclass
from itertools import chain

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from trimtab.advise.fields import LARGEST, first

NAMES = {
    "running": ("num_requests_running",),
    "waiting": ("num_requests_waiting",),
    "kv_share": ("kv_cache_usage_perc", "gpu_cache_usage_perc"),
    "token_gaps_s": ("inter_token_latency_seconds_sum", "time_per_output_token_seconds_sum"),
    "token_gaps": ("inter_token_latency_seconds_count", "time_per_output_token_seconds_count"),
    "preemptions": ("num_preemptions_total",),
    "started_at": ("inter_token_latency_seconds_created", "time_per_output_token_seconds_created"),
}
"""The metric names behind each field of a `Reading`, newest first. A server may expose both, with equal values."""
CACHE_INFO = "cache_config_info"
ANY_NAME = "|".join(chain([CACHE_INFO], *NAMES.values()))
SERIES = re.compile(rf"vllm[:_](?:{ANY_NAME})[{{\s].*")


@dataclass(frozen=True)
class Reading:
    """One engine's metrics at one moment. Token gaps and preemptions are totals since the engine started."""

    running: float | None
    waiting: float | None
    kv_share: float | None
    token_gaps_s: float | None
    token_gaps: float | None
    preemptions: float | None
    started_at: float | None
    kv_capacity_tokens: float | None


def sample_on(line: str) -> Sample | None:
    """Parses one line of a scrape, so that a damaged line loses only itself. Returns None for any other line."""
    series = SERIES.search(line) if "vllm" in line else None
    if series is None or "#" in line[: series.start()]:
        return None
    try:
        (family,) = text_string_to_metric_families(series[0])
    except (ValueError, IndexError, OverflowError):
        return None
    (sample,) = family.samples
    return sample._replace(name=sample.name[len("vllm:") :]) if 0 <= sample.value < LARGEST else None


class Scrape:
    def __init__(self) -> None:
        self._values: dict[tuple[str, str], dict[str, float]] = {}
        self._capacities: dict[str, float | None] = {}

    def __contains__(self, sample: Sample) -> bool:
        return sample.name in self._values.get(_engine(sample), {})

    def add(self, sample: Sample) -> None:
        if sample.name == CACHE_INFO:
            self._capacities[sample.labels.get("engine", "")] = _capacity_tokens(sample.labels)
        else:
            self._values.setdefault(_engine(sample), {})[sample.name] = float(sample.value)

    def readings(self) -> dict[tuple[str, str], Reading]:
        """The readings by model and engine. A data-parallel server has several engines."""
        return {
            (model, engine): Reading(
                **{field: first(values, *names) for field, names in NAMES.items()},
                kv_capacity_tokens=self._capacities.get(engine) or self._capacities.get(""),
            )
            for (model, engine), values in self._values.items()
            if "num_requests_running" in values
        }


def _engine(sample: Sample) -> tuple[str, str]:
    return sample.labels.get("model_name", ""), sample.labels.get("engine", "")


def _capacity_tokens(labels: dict[str, str]) -> float | None:
    def count(name: str) -> int:
        return int(labels[name]) if re.fullmatch(r"[0-9]{1,15}", labels.get(name, "")) else 0

    return count("kv_cache_size_tokens") or count("num_gpu_blocks") * count("block_size") or None
