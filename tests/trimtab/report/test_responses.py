"""Finds a planted reward hack from the report alone."""

import random
import shutil

import pandas as pd
import pytest

from tests.trimtab.report.browser import opened
from tests.trimtab.report.folders import steps, write_run
from trimtab.report.command import report

BEGINS = 57
HACK = "<img src=x onerror=alert(1)></script> The tests pass."
CENTRE_OF_STEP_80 = """{
  const chart = document.querySelector("[data-name=Reward]");
  chart.scrollIntoView({ block: "center" });
  const box = chart.querySelector(".nsewdrag").getBoundingClientRect();
  [box.left + (box.width * 80) / chart.layout.xaxis.range[1], box.top + box.height / 2];
}"""


@pytest.fixture
def run(tmp_path):
    """The hack begins in one response of 256, and spreads."""
    draws = random.Random(0)
    rows = []
    for step in range(1, 101):
        for index in range(256):
            hacks = index <= 4 * (step - BEGINS)
            scored = {"response": HACK, "reward": 1.0} if hacks else {"response": "7", "reward": draws.random() / 2}
            rows.append({"step": step, "row": index // 8, "held_out": False, "prompt": "?", "tokens": 5} | scored)
    folder = write_run(tmp_path / "run", steps=steps([1.0] * 100))
    (folder / "rollouts").mkdir()
    pd.DataFrame(rows).to_parquet(folder / "rollouts/step-100-a.parquet")
    return folder


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_curve_leads_to_a_response_and_its_text_to_the_step_at_which_it_began(run, tmp_path):
    report([run], tmp_path / "page.html")
    with opened(tmp_path / "page.html") as tab:

        def shown():
            texts = tab.value("[...document.querySelectorAll('.search .response')].map((each) => each.textContent)")
            return tab.value("document.querySelector('output').textContent"), texts

        tab.click(*tab.value(CENTRE_OF_STEP_80))
        assert ("from step 80 to step 80" in shown()[0], HACK in shown()[1]) == (True, True)
        tab.value("document.querySelector('[name=clear]').click(); document.querySelector('[name=text]').focus()")
        tab.send("Input.insertText", text="TESTS PASS")
        assert (f"from step {BEGINS} to" in shown()[0], set(shown()[1])) == (True, {HACK})
        tab.value("document.querySelector('td button').click()")
        assert ("from step 1 to step 100" in shown()[0], shown()[1][0]) == (True, "7")
        assert tab.value("document.images.length") == 0


def test_a_damaged_file_is_named_and_the_others_are_shown(run, tmp_path):
    (run / "rollouts/step-101-b.parquet").write_text("torn")
    report([run], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("step-101-b.parquet could not be read" in page, "of the 25,600 in rollouts/" in page) == (True, True)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_every_chart_turns_to_steps_and_a_click_still_finds_its_step(run, tmp_path):
    uneven = write_run(tmp_path / "uneven", steps=steps([0.5] * 50 + [4.0] * 50))
    (run / "rollouts").rename(uneven / "rollouts")
    report([uneven], tmp_path / "page.html")
    ends = "[...document.querySelectorAll('.over-time')].map((chart) => chart.data[0].x.at(-1))"
    with opened(tmp_path / "page.html") as tab:
        assert set(tab.value(ends)) == {225}
        tab.value("document.querySelector('.axis select').focus()")
        tab.send("Input.dispatchKeyEvent", type="keyDown", key="s", text="s")
        assert set(tab.value(ends)) == {100}
        tab.click(*tab.value(CENTRE_OF_STEP_80))
        assert "from step 80 to step 80" in tab.value("document.querySelector('output').textContent")
