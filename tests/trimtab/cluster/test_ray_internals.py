"""The real Ray with one of its private names removed. No test here starts a cluster, even if a guard fails."""

import subprocess
import sys

import pytest
import ray
from ray._private import ray_constants
from ray._private.node import Node

from trimtab.cluster import ray_internals
from trimtab.errors import RunError

WITHOUT_THE_SWITCH = """
import sys
from trimtab.cluster import ray_cluster, ray_internals
from trimtab.errors import RunError

def on_another_ray(check=ray_internals.require_loopback):
    assert "ray" not in sys.modules
    import ray
    ray.init = lambda **_: sys.exit("it would have started")
    check()
    del ray._private.ray_constants.ENABLE_RAY_CLUSTER
    check()

ray_internals.require_loopback = on_another_ray
try:
    with ray_cluster.private_cluster(1, 0):
        pass
except RunError as error:
    print(error)
"""


def test_a_private_cluster_does_not_start_without_the_switch_for_loopback():
    ran = subprocess.run([sys.executable, "-c", WITHOUT_THE_SWITCH], capture_output=True, text=True)
    assert ran.stdout == (
        f"Ray {ray.__version__} has no ray._private.ray_constants.ENABLE_RAY_CLUSTER, "
        "so Trimtab can't keep Ray on loopback; install ray==2.61.*\n"
    ), ran.stderr


def test_a_ray_that_ignores_the_setting_is_refused(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with pytest.raises(RunError, match=r"ignores RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, .* on loopback; install ray"):
        ray_internals.require_loopback()


def test_one_of_the_two_ways_to_silence_the_usage_module_must_be_there(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    monkeypatch.delattr(Node, "start_api_server")
    ray_internals.require_loopback()
    monkeypatch.delattr("ray._common.usage.usage_lib.get_cluster_config_to_report")
    with pytest.raises(RunError, match=r"has no \S+start_api_server or \S+_to_report, .* reporting off; install ray"):
        ray_internals.require_loopback()


def test_the_unused_services_are_off_only_while_ray_starts_and_one_may_be_missing(tmp_path, monkeypatch):
    monkeypatch.delattr(Node, "start_monitor")
    before, during = dict(vars(Node)), {}
    monkeypatch.setattr(ray, "init", lambda **_: during.update(vars(Node)))
    ray_internals.init_in(tmp_path)
    assert {name for name in during if during[name] is not before[name]} == {"start_api_server", "start_log_monitor"}
    assert dict(vars(Node)) == before


def test_an_init_that_takes_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda: None)
    with pytest.raises(RunError, match=r"has no _temp_dir in ray\.init, .*; install ray"):
        ray_internals.init_in(tmp_path)


def test_the_names_that_only_save_time_or_noise_may_be_missing(monkeypatch):
    monkeypatch.delattr("ray._private.worker._global_node")
    monkeypatch.delattr("ray._private.worker.print_to_stdstream")
    ray_internals.skip_graceful_shutdown()
    ray_internals.send_notices_to_log()
    assert not hasattr(ray._private.worker, "print_to_stdstream")
