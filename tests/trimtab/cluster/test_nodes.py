"""A run on several machines."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.trimtab.cluster.nodes import ADDRESS, Nodes
from tests.trimtab.commands import ROOT, Command, free_port, records, settings, trimtab, wait_for_steps
from trimtab.records.reading import read_records


@pytest.fixture(scope="module")
def nodes():
    if not shutil.which("ip") or subprocess.run(["unshare", "-nm", "true"], capture_output=True).returncode:
        pytest.skip("network namespaces need iproute2 and root")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # short, for Ray's sockets
        cluster = Nodes(Path(scratch))
        try:
            cluster.add(1)
            yield cluster
        finally:
            cluster.close()


def test_nodes_join_and_die_in_mid_run(nodes, job, tmp_path):
    out, own = tmp_path / "out", tmp_path / "only-on-the-head"
    own.mkdir()
    for name in ("rewards.py", "train.jsonl"):
        (job.parent / name).rename(own / name)
    nodes.add(2, hidden=[own])
    keys = settings(
        cluster__address=ADDRESS,
        cluster__weight_sync="broadcast",
        cluster__cpu_share=0.3,
        reward__function=f"{own}/rewards.py:score",
        data__path=own / "train.jsonl",
        train__checkpoint_every_steps=5,
        train__learning_rate=1e-6,
        train__max_groups=1990,
    )
    command = Command(
        "run", job, f"--out={out}", "--json", "--policy=static", *keys, env=nodes.env, through=nodes.inside(1)
    )

    def wait_for_slots(count):
        seen = len(read_records(out / "steps.jsonl"))
        while not (
            (steps := read_records(out / "steps.jsonl")[seen:])
            and steps[-1]["trainers"] + steps[-1]["samplers"] == count
        ):
            assert command.process.poll() is None, command.wait().stderr
            time.sleep(0.3)
        wait_for_steps(command, out, steps[-1]["step"] + 4)

    wait_for_slots(2)
    nodes.add(3, hidden=[own])
    wait_for_slots(3)
    samplers_node = 3 if "node 10.77.0.2." in next(out.glob("logs/slot-0*")).read_text() else 2
    nodes.kill(samplers_node)
    while not read_records(out / "faults.jsonl"):  # it is written once the cluster has shrunk
        assert command.process.poll() is None, command.wait().stderr
        time.sleep(0.3)
    wait_for_slots(2)
    command.process.send_signal(signal.SIGTERM)

    assert command.wait().status == 130, command.stderr
    steps = records(out / "steps.jsonl")
    assert [step["step"] for step in steps] == list(range(1, command.json["steps"] + 1))
    rows = [row for step in steps for row in step["prompt_ids"]]
    assert len(rows) == len(set(rows)) == command.json["groups"]["trained"]
    assert "The cluster has grown to 3 slots" in command.stderr
    assert "The cluster has shrunk to 2 slots" in command.stderr
    assert "Going on from step" not in command.stderr
    assert command.json["faults"] >= 1
    assert command.json["broadcasts"] > 0
    assert {f"node 10.77.0.{n}." in "".join(log.read_text() for log in out.glob("logs/slot-*")) for n in (1, 2, 3)} == {
        True
    }
    nodes.kill(5 - samplers_node)


def test_a_run_folder_that_a_node_cant_see_is_refused_at_the_start(nodes, job, tmp_path):
    (unshared := tmp_path / "unshared").mkdir()
    nodes.add(4, hidden=[unshared])
    keys = settings(cluster__address=ADDRESS)
    command = trimtab("run", job, f"--out={unshared}/out", *keys, env=nodes.env, through=nodes.inside(1))
    assert command.status == 2, command.stderr
    assert "node 10.77.0.4 can't use the run folder" in command.stderr


def test_tune_simulates_on_the_cluster(nodes, tmp_path):
    scenario = tmp_path / "short.toml"
    scenario.write_text((ROOT / "examples/scenarios/steady-8.toml").read_text().replace("= 200", "= 5"))
    arguments = ("--trials=3", "--jobs=2", f"--address={ADDRESS}", f"--out={tmp_path}/tuned.toml", "--json")
    command = trimtab("tune", scenario, *arguments, env=nodes.env, through=nodes.inside(1))
    assert command.json.get("trials") == 3, command.stderr


def test_an_address_where_nothing_answers_is_refused_at_once(job):
    command = trimtab("run", job, *settings(cluster__address=f"127.0.0.1:{free_port()}"), cwd=job.parent)
    assert (command.status, "no Ray cluster answers" in command.stderr) == (2, True)


def test_wide_slots_get_gpus_of_their_own_on_one_node_and_the_first_slots_share_a_node(nodes, job):
    nodes.add(8, gpus=3)
    nodes.add(9, gpus=4)
    command = [*nodes.inside(1), sys.executable, Path(__file__).with_name("placing.py"), job, ADDRESS]
    try:
        ran = subprocess.run(
            command, env=os.environ | nodes.env | {"NCCL_DEBUG": "WARN"}, capture_output=True, text=True
        )
    finally:
        nodes.kill(8)
        nodes.kill(9)
    assert ran.returncode == 0, ran.stderr
    slots = json.loads(ran.stdout.splitlines()[-1])
    assert [sampler[0] for sampler, *_ in slots] == ["10.77.0.9", "10.77.0.9", "10.77.0.8"]
    for sampler, *ranks in slots:
        assert ranks == [[*sampler[:2], "WARN", device] for device in range(2)]
    gpus = [(node, gpu) for (node, visible, *_), *_ in slots for gpu in visible.split(",")]
    assert len(set(gpus)) == len(gpus) == 6
