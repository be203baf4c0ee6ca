"""Real Ray nodes, each in a network namespace of its own. They reach each other, and have no route out."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

RAY = str(Path(sys.executable).with_name("ray"))
ADDRESS = "10.77.0.1:6379"


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Nodes:
    def __init__(self, scratch):
        self.scratch, self.prefix, self.processes = scratch, f"trimtab-{secrets.token_hex(3)}", {}
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "HOME": str(scratch),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_worker_prestart": "0",
            "RAY_health_check_period_ms": "1000",
            "GLOO_SOCKET_IFNAME": "eth0",
        }
        self.namespaces = []

    def inside(self, number):
        return ("ip", "netns", "exec", f"{self.prefix}-{number}")

    def add(self, number, hidden=(), gpus=0):
        """Node 1 is the head. `hidden` folders are empty on this node, as Ray's own is at first."""
        name, head = f"{self.prefix}-{number}", f"{self.prefix}-1"
        ip("netns", "add", name)
        self.namespaces.append(name)
        if number == 1:
            ip("-n", name, "link", "add", "eth0", "type", "bridge")
            ip("-n", name, "link", "set", "eth0", "address", "02:00:00:00:00:01")
        else:
            ip("-n", head, "link", "add", f"to{number}", "type", "veth", "peer", "name", "eth0", "netns", name)
            ip("-n", head, "link", "set", f"to{number}", "master", "eth0", "up")
        ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            ip("-n", name, "link", "set", device, "up")
        role = ["--head", "--include-dashboard=false", f"--temp-dir={self.scratch}/ray"]
        role = role if number == 1 else [f"--address={ADDRESS}"]
        options = ["--block", "--object-store-memory=200000000", f"--node-ip-address=10.77.0.{number}"]
        options += [f"--num-cpus={max(gpus, 1)}", f"--num-gpus={gpus}"]
        folders = [] if number == 1 else [self.scratch / "ray", *hidden]
        mounts = "".join(f"mount -t tmpfs none '{folder}' && " for folder in folders)
        log = self.scratch / f"node-{number}.log"
        with log.open("w") as output:
            self.processes[number] = subprocess.Popen(
                [*self.inside(number), "sh", "-c", f'{mounts}exec "$@"', "sh", RAY, "start", *role, *options],
                env=os.environ | self.env | {"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=output,
                cwd="/",
            )
        while "Ray runtime started" not in log.read_text():
            assert self.processes[number].poll() is None, log.read_text()
            time.sleep(0.1)

    def kill(self, number):
        """Every process in the namespace is one that we started there."""
        while pids := ip("netns", "pids", f"{self.prefix}-{number}").split():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            self.processes[number].poll()
        self.processes.pop(number).wait()

    def close(self):
        for number in list(self.processes):
            self.kill(number)
        for name in self.namespaces:
            ip("netns", "delete", name)
