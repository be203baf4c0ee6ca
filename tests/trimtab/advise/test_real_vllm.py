"""The curve from a real vLLM server's metrics, against what its client times. `pytest -s` shows the figures."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from statistics import median

import pytest

from tests.trimtab.commands import ROOT, Command, trimtab
from trimtab.config.profile import Decode

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

MODEL = ROOT / "examples" / "quickstart" / "model"
LOADS = (1, 8, 24, 48)
PROMPT, TOKENS = [2, 3, 4, 5], 200
SECONDS_EACH = 2.0
ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", tmp_path / "vllm.log"
    flags = f"--host 127.0.0.1 --port {port} --served-model-name tiny --enforce-eager --dtype float32"
    flags += " --kv-cache-memory-bytes 100000000 --max-num-seqs 64 --distributed-executor-backend uni"
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL]
    with log.open("w") as out:
        process = subprocess.Popen(
            [*command, *flags.split()], env=os.environ | ENVIRONMENT, stdout=out, stderr=out, start_new_session=True
        )
    try:
        while not is_up(url):
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the engine is a process of its own
        process.wait()


def is_up(url):
    try:
        return bool(OPENER.open(f"{url}/health"))
    except OSError:
        return False


def token_ms(url, sequences):
    body = {"model": "tiny", "prompt": [PROMPT] * sequences, "max_tokens": TOKENS, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    start = time.perf_counter()
    with OPENER.open(urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)) as reply:
        assert json.load(reply)["usage"]["completion_tokens"] == sequences * TOKENS
    return 1e3 * (time.perf_counter() - start) / TOKENS


def test_the_curve_matches_the_latencies_that_a_client_times(server):
    assert "no load" in trimtab("advise", server, "--seconds=0", "--json").json["findings"][0]
    token_ms(server, max(LOADS))  # the first request is slow
    watcher = Command("advise", server, "--follow", "--interval=0.2", "--json")
    timed = {sequences: [] for sequences in LOADS}
    try:
        assert "Watching" in watcher.process.stderr.readline()
        for sequences in (*LOADS, *reversed(LOADS)):  # there and back, so that drift in the machine's speed cancels
            end = time.monotonic() + SECONDS_EACH
            while time.monotonic() < end:
                timed[sequences].append(token_ms(server, sequences))
    finally:
        watcher.process.terminate()
    (model,) = watcher.wait().json["models"]
    curve = Decode(**model["curve"]["decode"]).curve()
    fitted = {n: 1e3 * curve(n, n * (len(PROMPT) + TOKENS / 2)) for n in LOADS}
    client = {n: median(timed[n]) for n in LOADS}
    print(model["curve"], *(f"n={n}: client {client[n]:.2f} ms, curve {fitted[n]:.2f} ms" for n in LOADS), sep="\n")
    assert model["curve"]["sequences"] == [min(LOADS), max(LOADS)]
    assert fitted == pytest.approx(client, rel=0.3)
