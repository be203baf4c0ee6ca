"""The files of examples/monitoring, with a real Prometheus on loopback that scrapes a real run."""

import json
import math
import re
import shutil
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from tests.trimtab.commands import ROOT, Command, free_port, records, settings, trimtab
from tests.trimtab.monitoring.scraping import get, needs_prometheus
from trimtab.config.shipped import write_example

EXAMPLES = ROOT / "examples" / "monitoring"
DASHBOARD = json.loads((EXAMPLES / "dashboard.json").read_text())
STEPS = 30
POLICY = "script = [{ step = 6, trainers = 2 }]"


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], cwd=EXAMPLES, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """With the shipped configuration, but for the port, and intervals that suit a run of seconds."""
    folder, port, target = tmp_path_factory.mktemp("prometheus"), free_port(), free_port()
    shutil.copy(EXAMPLES / "alerts.yml", folder)
    config = (EXAMPLES / "prometheus.yml").read_text().replace(":9400", f":{target}")
    (folder / "prometheus.yml").write_text(re.sub(r"_interval: \w+", "_interval: 500ms", config))
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder) as process:
        try:
            yield SimpleNamespace(port=port, target=target, started=time.time())
        finally:
            process.kill()


@pytest.fixture(scope="module")
def run(prometheus, tmp_path_factory):
    folder, last_scrape = tmp_path_factory.mktemp("monitored"), ""
    write_example("quickstart", folder)
    (folder / "move.toml").write_text(POLICY)
    options = settings(monitor__port=prometheus.target, train__steps=STEPS, cluster__slots=3)
    command = Command("run", "job.toml", "--policy=move.toml", "--out=run", *options, cwd=folder)
    while command.process.poll() is None:
        with suppress(OSError):
            last_scrape = get(prometheus.target)
        with suppress(subprocess.TimeoutExpired):
            command.process.communicate(timeout=0.5)
    assert command.wait().status == 0, command.stderr
    return SimpleNamespace(steps=records(folder / "run" / "steps.jsonl"), last_scrape=last_scrape, ended=time.time())


def api(prometheus, path, **parameters):
    return json.loads(get(prometheus.port, f"/api/v1/{path}?{urlencode(parameters)}"))["data"]


def values(prometheus, run, query):
    """Over the whole run, with the dashboard's variables filled in as Grafana would."""
    query = query.replace("$instance", f"127.0.0.1:{prometheus.target}").replace("$window", "1m")
    series = api(prometheus, "query_range", query=query, start=prometheus.started, end=run.ended, step=0.25)["result"]
    return [number for each in series for _, value in each["values"] if math.isfinite(number := float(value))]


@needs_prometheus
def test_promtool_accepts_the_configuration_and_the_rules_pass_their_tests():
    promtool("check", "config", "prometheus.yml")
    assert "SUCCESS" in promtool("test", "rules", "alerts_test.yml")


@needs_prometheus
def test_promtool_accepts_a_real_runs_metrics(run):
    assert "trimtab_reward_mean" in run.last_scrape
    promtool("check", "metrics", input=run.last_scrape)


@needs_prometheus
def test_prometheus_holds_what_the_run_recorded(prometheus, run):
    rewards = values(prometheus, run, 'trimtab_reward_mean{split="train"}')
    assert len(set(rewards)) > 1
    assert set(rewards) <= {step["reward_mean"] for step in run.steps}
    assert {1, 2} <= set(values(prometheus, run, 'trimtab_slots{role="trainer"}'))
    imbalance = "trimtab_ledger_issued_groups - sum without (state) (trimtab_ledger_groups)"
    assert set(values(prometheus, run, imbalance)) == {0}


@needs_prometheus
def test_every_dashboard_query_returns_data(prometheus, run):
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    # The run is shorter than the time that the annotation looks back.
    queries += [each["expr"].replace("offset 15s", "offset 1s") for each in DASHBOARD["annotations"]["list"]]
    assert len(queries) > 30
    assert [query for query in queries if not values(prometheus, run, query)] == []
    (chooser,) = (each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", chooser).groups()
    assert api(prometheus, f"label/{label}/values", **{"match[]": metric}) == [f"127.0.0.1:{prometheus.target}"]


@needs_prometheus
def test_the_rules_read_series_that_a_real_run_has_and_none_fires(prometheus, run):
    (group,) = api(prometheus, "rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    selectors = {each for rule in group["rules"] for each in re.findall(r"trimtab_\w+(?:\{.*?\})?", rule["query"])}
    assert len(selectors) > 10
    assert [each for each in selectors if not values(prometheus, run, each)] == []
    assert values(prometheus, run, 'ALERTS{alertstate="firing"}') == []


def test_a_busy_port_is_reported_before_the_run_starts(job, busy_port, tmp_path):
    command = trimtab("run", job, f"--out={tmp_path / 'run'}", *settings(monitor__port=busy_port))
    assert command.status == 2
    assert f"{busy_port}: Address already in use" in command.stderr
    assert not (tmp_path / "run").exists()
