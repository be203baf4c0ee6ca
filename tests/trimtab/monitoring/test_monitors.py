import socket
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest

from tests.trimtab.commands import free_port
from tests.trimtab.monitoring.scraping import replay, scrape
from trimtab.config.job import Monitor
from trimtab.config.settings import validated
from trimtab.errors import InputError
from trimtab.monitoring.isolation import Background, Fuse
from trimtab.monitoring.monitors import Monitors
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord
from trimtab.simulation.records import Records


def test_metrics_are_served_on_loopback_only_and_the_port_is_freed(simulated, tmp_path):
    port, said, name = free_port(), [], 'a "quoted"\nname\\'
    with closing(Monitors(Monitor(port=port), said.append)) as monitors:
        assert scrape(port)["steps_total"] == 0
        monitors.start(tmp_path / name, {})
        replay(simulated, monitors)
        found = scrape(port)
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]
    assert found["steps_total"] == len(simulated.steps)
    assert any(key.startswith(f"run_info/{name}/") for key in found)
    assert said == [f"Serving http://127.0.0.1:{port}/metrics"]
    monitors.close()
    Monitors(Monitor(port=port), said.append).close()


def test_another_host_is_served_if_the_job_names_it():
    port = free_port()
    with closing(Monitors(Monitor(port=port, host="127.0.0.2"), print)):
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert ("127.0.0.2", port) in listening


def test_a_busy_port_is_bad_input(busy_port):
    with pytest.raises(InputError, match=rf"127\.0\.0\.1:{busy_port}: Address already in use; .* choose another"):
        Monitors(Monitor(port=busy_port), print)


def test_a_malformed_host_is_bad_input():
    with pytest.raises(InputError, match="must be an address of this machine"):
        Monitors(Monitor(port=free_port(), host="127..1"), print)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"host": "0.0.0.0"}, "without a port"),
        ({"port": 70000}, "port is 70000"),
        ({"port": 9400, "host": ""}, "host is ''"),
        ({"wandb": "team/project"}, "WANDB_ENTITY"),
    ],
)
def test_bad_settings_name_their_cause(values, cause):
    with pytest.raises(InputError, match=cause):
        validated(Monitor, values, "job.toml")


@pytest.mark.parametrize(("extra", "value"), [("tensorboard", True), ("wandb", "project")])
def test_a_missing_extra_says_how_to_install_it(extra, value, monkeypatch):
    for name in [name for name in sys.modules if name.startswith((extra, "trimtab.monitoring.tensorboard_log"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(InputError, match=rf"monitor\.{extra} is set.*with that extra"):
        Monitors(Monitor(**{extra: value}), print)


def test_nothing_is_imported_unless_asked_for():
    code = """
import pathlib, sys
from trimtab.monitoring.monitors import Monitor, Monitors
monitors = Monitors(Monitor(), print)
monitors.start(pathlib.Path(), {}), monitors.step(None), monitors.decision(None), monitors.close()
print(*{"prometheus_client", "tensorboard", "wandb", "numpy"} & sys.modules.keys(), end="")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == ""


def test_bad_records_and_bad_clients_warn_once_and_stop_nothing(simulated, capfd):
    port, said = free_port(), []
    with closing(Monitors(Monitor(port=port), said.append)) as monitors, socket.create_connection(("127.0.0.1", port)):
        monitors.step(StepRecord(decode=7))
        monitors.decision(DecisionRecord())
        replay(simulated, monitors)
        assert scrape(port)["steps_total"] == len(simulated.steps)
    assert len(said) == 1
    assert said[0].startswith("warning: /metrics failed (TypeError")
    assert capfd.readouterr().err == ""


def test_a_warning_that_cannot_be_shown_raises_nothing_but_an_interrupt_passes():
    fuse = Fuse("a log", lambda text: 1 / 0)
    with fuse:
        raise OSError
    with pytest.raises(KeyboardInterrupt), fuse:
        raise KeyboardInterrupt


class Stuck(Records):
    def __init__(self):
        super().__init__()
        self.entered, self.released, self.closed = threading.Event(), threading.Event(), threading.Event()

    def step(self, record):
        self.entered.set()
        self.released.wait()
        super().step(record)

    def close(self):
        self.closed.set()


def test_a_log_that_hangs_loses_records_instead_of_holding_up_steps_or_the_end():
    sink, said = Stuck(), []
    log = Background(sink, Fuse("a log", said.append), backlog=3, every_s=0.01)
    log.step(StepRecord(step=0))
    sink.entered.wait()
    for step in range(1, 100):
        log.step(StepRecord(step=step))
    log.close(timeout_s=0)
    assert len(said) == 1
    assert "can't keep up" in said[0]
    sink.released.set()
    sink.closed.wait()
    assert [record.step for record in sink.steps] == [0, 1, 2, 3]
