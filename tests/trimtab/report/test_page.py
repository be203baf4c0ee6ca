"""The page and the command."""

import json
import re
import shutil
import subprocess

import plotly.graph_objects
import pytest

from tests.trimtab.commands import records, trimtab
from tests.trimtab.report.browser import FLAGS
from tests.trimtab.report.folders import SUMMARY, Page, change, reported, steps, write_run
from trimtab.errors import InputError
from trimtab.records.bottleneck import bottleneck
from trimtab.records.recorded_steps import read_steps
from trimtab.report.command import describe, report

MARKUP = '</script><img src=x onerror="document.title=1"><a href="x">{{ 7*7 }}</a><!--'
NAME = "<img src=x onerror=1><a href='x'>&amp;"


@pytest.fixture
def marked_up(tmp_path):
    """A live run's folder with every optional file, and markup wherever there can be text."""
    chat = [{"role": "<b>system", "content": MARKUP}, {"role": "user", "content": [{"text": "in parts"}]}]
    folder = write_run(
        tmp_path / NAME,
        SUMMARY | {"status": "failed", "error": MARKUP + "\x1b[2J"},
        steps=steps([1.0] * 40, predicted_goodput=0.5, measured_goodput=lambda step: None if step < 3 else 0.4),
        decisions=[change(20, trainers=2) | {"reason": MARKUP, "message": MARKUP, "guard": MARKUP}],
        samples=[
            {"step": 5, "row": 1, "prompt": MARKUP, "response": f"first {MARKUP}", "reward": 0.0},
            {"step": 35, "row": 2, "prompt": chat, "response": "half a pair \ud83d, and 数学", "reward": None},
        ],
        evals=[{"step": step, "time_s": step, "reward_mean": step / 50, "prompts": 8} for step in (0, 20, 40)],
        faults=[{"step": 30, "time_s": 30.5, "what": MARKUP, "recovery_s": 4.0}],
    )
    (folder / "error.txt").write_text(MARKUP)
    return folder


def test_the_command_reports_on_a_simulated_run(simulated, tmp_path):
    done = trimtab("report", simulated["default"], "--json", cwd=tmp_path)
    (run,), page = done.json["runs"], Page((tmp_path / "trimtab-report.html").read_text(encoding="utf-8"))
    assert (done.status, run["status"], run["simulated"]) == (0, "finished", True)
    code, sentence = bottleneck(read_steps(simulated["default"] / "steps.jsonl")[-20:])
    assert run["bottleneck"] == code
    assert sentence in page.text
    assert "(simulated)" in run["findings"]["Outcome"]
    assert "can't tell whether the run learnt faster" in run["findings"]["Did it help?"]
    assert {"Simulated progress", "Decode latency", "Lag", "Gradient noise against the batch"} <= page.charts.keys()
    assert "Reward" not in page.charts


def test_a_failed_run_is_reported_with_status_0_and_bad_input_with_2(tmp_path):
    folder = write_run(tmp_path / "run", SUMMARY | {"status": "failed", "error": "out of memory"}, steps=[])
    done = trimtab("report", folder, "--out", tmp_path / "new" / "page.html")
    assert done.status == 0
    assert "Failed after no steps. The error: out of memory." in done.stdout
    assert "out of memory" in Page((tmp_path / "new" / "page.html").read_text(encoding="utf-8")).text
    refused = trimtab("report", tmp_path / "none", "--json", cwd=tmp_path)
    assert (refused.status, list(refused.json)) == (2, ["error"])


@pytest.mark.parametrize(("out", "cause"), [("run/steps.jsonl", "ends in .html"), ("folder.html", "can't write")])
def test_a_bad_destination_is_refused_and_nothing_is_left(tmp_path, out, cause):
    folder = write_run(tmp_path / "run")
    (tmp_path / "folder.html").mkdir()
    with pytest.raises(InputError, match=cause):
        report([folder], tmp_path / out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.html", "run"]


def test_the_charts_agree_with_the_run(simulated, tmp_path):
    _, _, page = reported(tmp_path, simulated["default"])
    stacked = zip(*(trace["y"] for trace in page.charts["Where the time went"]["data"]), strict=True)
    assert all(sum(slots) == pytest.approx(8, rel=1e-3) for slots in stacked)
    decisions = records(simulated["default"] / "decisions.jsonl")
    changes = [each for each in decisions if each["before"] != each["after"] or each["rate_change"]]
    marks = [text for trace in page.charts["The knobs"]["data"] for text in trace.get("text", [])]
    assert {int(re.search(r"Step (\d+)", text)[1]) for text in marks} == {each["step"] for each in changes} != set()
    assert all(each["message"] in page.text for each in changes)
    base_ms = float(re.search(r"The fit is ([\d.]+)", page.text)[1])
    assert base_ms == pytest.approx(7.64, rel=0.05)  # the profile's


@pytest.mark.parametrize("count", [0, 1, 2, 40])
@pytest.mark.parametrize("unknown", [None, float("nan")])
def test_only_the_fixed_fields_are_needed_and_readings_may_be_missing(tmp_path, count, unknown):
    sparse = steps([1.0] * count, ess=unknown, noise_scale_groups=unknown, reward_mean=unknown)
    decisions = [change(1, trainers=2)]
    folders = (
        write_run(tmp_path / "fixed", steps=steps([1.0] * count), decisions=decisions),
        write_run(tmp_path / "sparse", None, steps=sparse, decisions=decisions),
    )
    run, result, page = reported(tmp_path, *folders)
    assert (run["steps"], run["bottleneck"]) == (count, "unknown")
    assert ("The knobs" in page.charts) == ("Reward" in page.charts) == bool(count)
    assert not re.search(r"\b(nan|None|inf)\b", page.text + json.dumps(result, allow_nan=False))


def test_a_crashed_simulation_is_still_labelled(simulated, tmp_path):
    folder = shutil.copytree(simulated["static"], tmp_path / "run", ignore=shutil.ignore_patterns("summary.json"))
    run, _, _ = reported(tmp_path, folder)
    assert (run["status"], run["simulated"]) == ("crashed", True)
    assert "the policy pins every knob" in run["findings"]["Controller"]
    (folder / "steps.jsonl").write_text("")
    assert reported(tmp_path, folder)[0]["simulated"]


def test_runs_race_only_against_their_own_kind(simulated, tmp_path):
    slow, fast = (
        write_run(tmp_path / name, steps=steps(s)) for name, s in (("slow", [3.0] * 30), ("fast", [1.0] * 40))
    )
    _, result, page = reported(tmp_path, slow, fast, *simulated.values())
    real, modelled = result["comparisons"]
    assert real["time_s"] == {"fast": 30, "slow": 90}
    assert "slow took 3.00 times as long" in page.text
    assert list(modelled["time_s"]) == ["default", "static"]
    assert [trace["name"] for trace in page.charts["Reward"]["data"]] == ["slow", "fast"]


def test_runs_that_learn_nothing_have_no_winner(tmp_path):
    folders = [write_run(tmp_path / name, steps=steps([1.0] * 9, reward_mean=0.5)) for name in "ab"]
    assert reported(tmp_path, *folders)[1]["comparisons"][0]["time_s"] == {}


def test_the_optional_files_and_fields_are_shown(marked_up, tmp_path):
    run, _, page = reported(tmp_path, marked_up)
    assert page.trace("Reward", "held out")["y"] == [0, 0.4, 0.8]
    assert page.trace("Goodput", "measured")["y"][:3] == [None, None, 0.4]
    assert "On held-out prompts, reward went from 0.000 to 0.800." in run["findings"]["Outcome"]
    assert run["findings"]["Warnings"] == "The run had 1 fault, and recovery took 4 s."
    assert all(text in page.text for text in ("in parts", "and 数学", "row 2"))


def test_text_stays_text_and_every_figure_is_valid(marked_up, simulated, tmp_path):
    _, result, page = reported(tmp_path, marked_up, simulated["default"])
    assert all(text in page.text for text in (NAME, f"first {MARKUP}", "<b>system"))
    for tag, attributes in page.elements:
        assert tag != "img"
        assert not {"src", "onerror"} & attributes.keys()
        assert attributes.get("href", "#").startswith(("#", "data:"))
    for figure in page.charts.values():
        assert set(re.findall(r"<(/?\w+)", json.dumps(figure))) <= {"b", "/b", "br", "extra", "/extra"}
        plotly.graph_objects.Figure(figure)  # raises on a key or a value that Plotly doesn't know
    assert "\x1b" not in describe(result)


def test_a_long_run_stays_small_and_keeps_its_spikes_and_role_moves(tmp_path):
    count, long_text = 10_000, "<" * 9000
    folder = write_run(
        tmp_path / "run",
        steps=steps([1.0] * count, ess=lambda step: 0.2 if step == 4321 else 1.0, concurrency=lambda step: step % 50),
        decisions=[change(3, trainers=2)]
        + [change(step, concurrency=9, batch_groups=9) | {"message": "why " * 60} for step in range(4, count, 3)],
        samples=[{"step": n // 4, "prompt": long_text, "response": long_text, "reward": n} for n in range(400)],
    )
    _, result, page = reported(tmp_path, folder)
    assert result["bytes"] < 10e6
    assert min(page.trace("Effective sample size", "by token")["y"]) == 0.2
    assert "trainers 1 → 2" in page.text
    assert "Of 3,333 changes, 1000 are shown" in page.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize(("tab", "least_charts"), [("all", 9), ("run-1", 8)])
def test_a_browser_draws_the_charts_and_is_asked_for_nothing_else(marked_up, tmp_path, tab, least_charts):
    report([marked_up, write_run(tmp_path / "other")], tmp_path / "page.html")
    flags = [*FLAGS, "--enable-logging=stderr", "--dump-dom", f"--user-data-dir={tmp_path / 'profile'}"]
    url = f"{(tmp_path / 'page.html').as_uri()}#{tab}"
    done = subprocess.run(["chromium", *flags, url], capture_output=True, text=True, check=True)
    page = Page(done.stdout)
    # The page's policy allows no request, and the console would name each one that was tried, and each script error.
    policy = next(attributes["content"] for _, attributes in page.elements if "http-equiv" in attributes)
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert [line for line in done.stderr.splitlines() if "CONSOLE" in line] == []
    assert sum("js-plotly-plot" in attributes.get("class", "") for _, attributes in page.elements) >= least_charts
    assert {attributes["data-title"] for _, attributes in page.elements if "data-title" in attributes} == {
        "Download plot as a PNG"
    }
    assert not [tag for tag, attributes in page.elements if tag == "img" or "x" in (attributes.get("xlink:href"),)]
    if tab == "all":
        assert NAME in Page(re.search(r'<text class="legendtext".*?</text>', done.stdout)[0]).text
