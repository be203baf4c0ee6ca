"""vLLM's metrics, from files and over HTTP. `test_real_vllm.py` checks the same against vLLM itself."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.trimtab.advise.logs import Exporter, advise, by_code, true_latency_s
from tests.trimtab.commands import Command
from trimtab.advise import words
from trimtab.advise.sources import Servers
from trimtab.errors import InputError

TRUE_CURVE = {"base_ms": 8, "per_sequence_ms": 0.1, "per_kv_token_ms": 5e-4, "knee_sequences": 0, "past_knee_ms": 0}


@pytest.fixture
def serve():
    """Starts a server that answers with each page in turn, and then keeps to the last. A number is a status."""
    servers = []

    def start(*pages, login=None):
        left = list(pages)

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                page = left.pop(0) if len(left) > 1 else left[0]
                if login and self.headers["Authorization"] != f"Basic {base64.b64encode(login).decode()}":
                    page = 401
                if self.path.partition("?")[0] != "/metrics":
                    page = 404
                self.send_response(page if isinstance(page, int) else 200)
                self.end_headers()
                self.wfile.write(str(page).encode())

        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def watched(urls, rounds):
    servers = Servers(urls)
    for _ in range(rounds):
        servers.poll()
    return servers.finish().as_result()


@pytest.mark.parametrize("generations", [("old",), ("new",), ("old", "new")])
def test_the_curve_is_recovered_under_either_generation_of_names(saved, generations):
    result = advise(saved("".join(Exporter(generations).sweep())))
    (model,) = result["models"]
    assert (model["model"], model["curve"]["points"], model["curve"]["sequences"]) == ('a "b" {c}', 10, [2, 64])
    assert model["curve"]["decode"] == pytest.approx(TRUE_CURVE, rel=1e-3)
    assert "8 + 0.1 n + 0.0005 kv_tokens" in words.report(result)


@pytest.mark.parametrize("scrapes_missed", [0, 50])
def test_a_restart_is_left_out_even_if_the_counters_have_passed_their_old_values(saved, scrapes_missed):
    before, restarted = Exporter().sweep(), Exporter()
    for _ in range(scrapes_missed):
        restarted.scrape_after(30)
    text = "".join([*before, restarted.scrape_after(64, 30), *restarted.sweep()])
    if not scrapes_missed:
        text = text.replace("_created", "_not_exposed")
    (model,) = advise(saved(text))["models"]
    assert (model["restarts"], model["curve"]["points"]) == (1, 20)
    assert model["curve"]["decode"] == pytest.approx(TRUE_CURVE, rel=1e-3)


def test_no_curve_is_invented_from_one_scrape_or_one_load(saved):
    exporter = Exporter()
    for scrapes in (1, 10):
        result = advise(saved("".join(exporter.scrape_after(8) for _ in range(scrapes))))
        assert (result["models"][0]["curve"], result["advice"][0]["speedup"]) == (None, None)
        assert "latency curve" in result["unknown"][0]


def test_a_scrape_survives_utf_16_timestamps_and_damaged_lines(saved):
    scrape = Exporter().scrape_after(8, waiting=3)
    damaged = 'vllm:num_requests_running{engine="0\nvllm:num_requests_waiting NaN\nvllm:num_requests_waiting{} \n'
    text = "".join(f"[03:04:05] {line}\r\n" for line in (damaged + scrape).splitlines())
    assert advise(saved(text.encode("utf-16"))) == advise(saved(scrape))


def test_a_queue_beside_a_free_cache_raises_the_limit_by_a_gain_from_the_curve(saved):
    exporter = Exporter()
    result = advise(saved("".join(exporter.scrape_after(n, waiting=10) for n in (10, 20, 30) for _ in range(3))))
    (advice,) = result["advice"]
    assert advice["settings"] == ("--max-num-seqs: 30 or more",)
    assert advice["speedup"] == pytest.approx(1.5 * true_latency_s(20, 2000) / true_latency_s(30, 3000), rel=1e-3)


def test_a_full_cache_is_never_told_to_take_more(saved):
    exporter = Exporter()
    assert list(by_code(advise(saved(exporter.scrape_after(50, 300, waiting=10))))) == ["kv_cache_full"]
    before = exporter.scrape_after(50, waiting=10)
    exporter.preemptions.inc(4)
    (advice,) = advise(saved(before + exporter.scrape_after(50, waiting=10)))["advice"]
    assert "4 times" in advice["why"]


def test_servers_of_one_model_are_pooled_and_one_may_be_down(serve):
    light, heavy = Exporter(), Exporter(("old",))
    urls = [
        serve(*(light.scrape_after(2) for _ in range(6))),
        serve(*(503 if turn == 2 else heavy.scrape_after(40) for turn in range(6))) + "/v1",
        serve(500),
    ]
    result = watched([*urls, urls[0] + "/metrics"], rounds=6)
    (model,) = result["models"]
    assert (model["engines"], model["curve"]["sequences"], model["curve"]["points"]) == (2, [2, 40], 9)
    assert "uneven_load" in by_code(result)
    assert f"6 of 6 scrapes: can't scrape {urls[2]}/metrics: it answered with status 500" in result["unknown"][0]


def test_engines_that_stand_idle_point_to_the_trainer(serve):
    exporter = Exporter()
    assert "idle_engines" in by_code(watched([serve(*(exporter.scrape_after(n) for n in (8, 0, 0, 8)))], rounds=4))


@pytest.mark.parametrize(("page", "cause"), [(404, "status 404"), ("up 1\n", "no vLLM metrics")])
def test_a_server_that_is_not_vllm_is_refused(serve, page, cause):
    with pytest.raises(InputError, match=cause):
        advise(serve(page))


def test_a_password_is_sent_as_utf8_and_no_proxy_is_used(serve, monkeypatch):
    monkeypatch.setenv("http_proxy", serve(502))
    monkeypatch.setenv("no_proxy", "")
    url = serve(Exporter().scrape_after(0), login="me:пароль".encode())
    assert watched([url.replace("//", "//me:пароль@")], rounds=1)["framework"] == "vllm"


def test_a_password_reaches_the_server_and_is_never_printed(serve):
    good, down = serve(Exporter().scrape_after(0), login=b"me:hunter2/@"), serve(503)
    urls = [url.replace("//", "//me:hunter2%2F@@") + "/metrics?token=hunter2" for url in (good, down)]
    command = Command("advise", *urls, "--seconds=0.1", "--json").wait()
    assert (command.status, "no load" in command.json["findings"][0]) == (0, True)
    assert "hunter2" not in command.stdout + command.stderr


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@{host}",
        "http://me:hunter2@{host}/a b?token=hunter2",
        "http://me:hunter2@{host}x",
        "http://{host}/hunter2@{host}",
        "http://me:[hunter2@{host}",
        "me:hunter2@{host}/metrics",
        "ftp://me:hunter2@{host}",
    ],
)
def test_a_password_is_not_in_any_error(serve, url):
    with pytest.raises(InputError) as error:
        advise(url.format(host=serve(401).removeprefix("http://")))
    assert "hunter2" not in str(error.value)
