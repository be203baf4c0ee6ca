"""Reads metrics as Prometheus would, and feeds listeners as the control loop does."""

import shutil
from itertools import zip_longest
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus: apt install prometheus"
)


def get(port, path="/metrics"):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
        return response.read().decode()


def by_name(families):
    """Keyed like `slots/trainer`: the name less its prefix, and its labels' values, sorted by label."""
    return {
        "/".join([sample.name.removeprefix("trimtab_"), *(v for _, v in sorted(sample.labels.items()))]): sample.value
        for family in families
        for sample in family.samples
    }


def scrape(port):
    return by_name(text_string_to_metric_families(get(port)))


def replay(run, listener):
    for step, decision in zip_longest(run.records.steps, run.records.decisions):
        listener.step(step)
        if decision:
            listener.decision(decision)
    return listener
