"""A real run gives slots back to Ray and takes them again."""

import re
import signal
import time

import psutil

from tests.trimtab.commands import Command, records, settings, trimtab, wait_for_steps
from trimtab.records.reading import read_records


def test_a_run_gives_slots_back_and_takes_one_again_and_loses_nothing(job, tmp_path):
    out, policy = tmp_path / "out", tmp_path / "policy.toml"
    policy.write_text("objective.max_slots = 1")
    keys = settings(cluster__slots=2, cluster__weight_sync="broadcast", train__max_groups=10**6)
    keys += settings(train__learning_rate=1e-6, train__checkpoint_every_steps=7)
    command = Command("run", job, f"--policy={policy}", f"--out={out}", "--json", *keys)

    def wait_for_slots(count):
        seen = len(read_records(out / "steps.jsonl"))
        while not any(
            each["trainers"] + each["samplers"] == count for each in read_records(out / "steps.jsonl")[seen:]
        ):
            assert command.process.poll() is None, command.wait().stderr
            time.sleep(0.2)
        wait_for_steps(command, out, len(read_records(out / "steps.jsonl")) + 6)

    wait_for_slots(1)
    given_back = int(re.search(r"process (\d+)", (out / "logs/slot-1.log").read_text())[1])
    while psutil.pid_exists(given_back):
        time.sleep(0.1)
    policy.write_text("objective.max_slots = 2")
    policy.replace(out / "policy.toml")
    wait_for_slots(2)
    command.process.send_signal(signal.SIGTERM)

    assert (command.wait().status, command.json["faults"]) == (130, 0), command.stderr
    reasons = [each["reason"] for each in records(out / "decisions.jsonl")]
    assert reasons.index("fewer_slots") < reasons.index("more_slots")
    assert (command.json["groups"]["dropped"], command.json["groups"]["failed"]) == (0, 0)
    assert command.json["gpu_hours"] < 2 * records(out / "steps.jsonl")[-1]["time_s"] / 3600
    assert trimtab("report", out, f"--out={tmp_path}/page.html").status == 0
