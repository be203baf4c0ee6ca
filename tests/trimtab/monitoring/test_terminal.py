import os
import pty
import re
import subprocess
import sys

import pytest

from tests.scenarios import changed
from tests.trimtab.monitoring.scraping import replay
from trimtab.monitoring.readings import values_in_words
from trimtab.monitoring.status import Status
from trimtab.monitoring.terminal import Terminal
from trimtab.records.bottleneck import RECENT_STEPS, bottleneck
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord


def shown(status, width=200, **options):
    return "\n".join(line.plain for line in status.lines(width, **options))


def test_the_view_shows_progress_roles_the_bottleneck_and_the_last_changes(simulated):
    status, move = Status(), simulated.moves[0]
    for step, decision in zip(simulated.records.steps[: move["step"]], simulated.records.decisions, strict=False):
        status.step(step)
        status.decision(decision)
    text = shown(status, 400)
    assert re.search(rf"step {step.step} .* {step.share:.0%}, .* in, about .* left", text)
    assert "14 training, 2 sampling" in text
    assert bottleneck(simulated.records.steps[: move["step"]][-RECENT_STEPS:])[1] in text
    assert f"step {move['step']}: trainers 14 to {move['after']['trainers']}" in text
    assert move["message"] in text


def test_a_proposal_that_a_guard_holds_back_is_put_in_words(simulated):
    status, held = Status(), next(each for each in simulated.records.decisions if each.guard == "payback")
    status.step(simulated.records.steps[0])
    status.decision(held)
    assert re.search(r"holding +considering .* to \d+.*predicted\), but the gain forgone so far", shown(status))


def test_the_view_tells_of_start_up_silence_and_a_run_with_no_known_end(simulated):
    now = [0.0]
    status = Status(lambda: now[0])
    now[0] = 12
    assert "12 s so far; waiting for the first step" in shown(status)
    status.step(changed(simulated.records.steps[0], share=None, remaining_s=None, wanted_trainers=9))
    assert not re.search("ago|left", shown(status))
    now[0] = 57
    assert "the last step ended 45 s ago" in shown(status)
    assert "moving to 9 training" in shown(status)


@pytest.mark.parametrize("width", [5, 40, 79])
def test_the_view_fits_any_width_and_can_do_without_unicode(simulated, width):
    status = replay(simulated, Status())
    assert max(line.cell_len for line in status.lines(width)) == width
    assert shown(status, width, ascii_only=True).isascii()


def test_output_that_is_no_terminal_gets_plain_lines_and_text_stays_text(simulated, capsys):
    with Terminal() as terminal:
        replay(simulated, terminal)
        terminal.say("[bold]reward[/nothing] :smile:")
    out, err = capsys.readouterr()
    assert out == ""
    assert "\x1b" not in err
    rows = re.findall(r"^ +(\d+) (?!.*[a-z]{2})", err, re.M)  # a wrapped reason may also begin with a number
    assert list(map(int, rows)) == [step.step for step in simulated.records.steps]
    assert err.count("  >> step") == len(simulated.shown)
    assert err.endswith("[bold]reward[/nothing] :smile:\n")


def test_the_view_shows_the_summed_gain_an_alarm_and_the_latest_distance(simulated):
    status, step = Status(), simulated.records.steps[0]
    status.step(changed(step, step=20, kl_from_start=0.031))
    assert not re.search("gain  |ALARM", shown(status))
    total = {"reward_gain_sum": 0.3, "reward_gain_sum_error": 0.05, "reward_gain_steps": 18}
    status.step(changed(step, step=21, alarm="warning", alarm_cause="the entropy rose", **total))
    assert "+0.300 (+0.202 to +0.398) over 18 of 21 steps" in shown(status)
    assert "warning: the entropy rose" in shown(status)
    assert "0.031 nats a token from the start, at step 20" in shown(status)
    status.step(changed(step, step=11))
    assert "from the start" not in shown(status)


def test_fast_steps_share_a_line_but_every_change_warning_and_score_is_printed(capsys):
    with Terminal(line_every_s=10) as terminal:
        for step in range(1, 31):
            gain = None if step == 1 else 0.002
            score = 0.5 if step == 7 else None
            terminal.step(StepRecord(step=step, time_s=float(step), reward_gain=gain, eval_reward_mean=score))
            if step == 5:
                knobs = {"before": {"trainers": 2}, "after": {"trainers": 1}}
                terminal.decision(DecisionRecord(step=5, reason="r", message="why " * 60, warning="look out", **knobs))
    err = capsys.readouterr().err
    lines = re.findall(r"^ +(\d+) +[\d.]+ +(\S+)$", err, re.M)
    assert lines == [("1", "-"), *((step, "+0.0020") for step in ("2", "3", "13", "23", "30"))]
    assert all(text in err for text in (">> step 5: trainers 2 -> 1", "warning: look out", "step 7: held-out reward"))
    assert (err.count("why"), max(map(len, err.splitlines())) <= 120) == (60, True)


def test_a_small_change_gets_the_digits_that_show_it():
    assert values_in_words(1.21e-6, 1.24e-6) == ("1.21e-06", "1.24e-06")
    assert values_in_words(1.21e-6, 2.4e-6) == ("1.2e-06", "2.4e-06")


ON_A_TERMINAL = """
import sys
from trimtab.monitoring.terminal import Terminal
from trimtab.records.step_record import StepRecord
with Terminal(line_every_s=0) as terminal:
    for step in range(1, 301):
        record = StepRecord(step=step, time_s=step / 2, trainers=1, samplers=3, wanted_trainers=1, lending=0)
        record.share = step / 600
        terminal.step(record)
    print("stepped", file=sys.__stdout__, flush=True)
    input()
    terminal.say("the last line")
"""


def read_until(screen, marker):
    data = b""
    while marker not in data:
        data += os.read(screen, 65536)
    return data.decode()


@pytest.fixture
def on_a_terminal():
    screen, its_end = pty.openpty()
    env = {"PATH": os.environ["PATH"], "TERM": "xterm", "COLUMNS": "100", "LINES": "30", "PYTHONUTF8": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", ON_A_TERMINAL], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=its_end, env=env
    ) as process:
        os.close(its_end)
        try:
            assert process.stdout.readline() == b"stepped\n"
            yield process, screen
        finally:
            process.kill()


def test_on_a_terminal_every_line_scrolls_above_the_view(on_a_terminal):
    process, screen = on_a_terminal
    output = read_until(screen, b"50%, 150 s in")
    process.stdin.write(b"\n")
    process.stdin.flush()
    output += read_until(screen, b"the last line")
    assert process.wait() == 0
    os.close(screen)
    assert [int(number) for number in re.findall(r" (\d+) +\d+\.\d +1 +3\r", output)] == list(range(1, 301))
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l"), "the cursor is left hidden"


def test_a_terminal_that_hangs_up_does_not_end_the_run(on_a_terminal):
    process, screen = on_a_terminal
    os.close(screen)
    process.communicate(b"\n")
    assert process.returncode == 0


def test_a_closed_pipe_does_not_end_the_run():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", ON_A_TERMINAL], input=b"\n", stdout=subprocess.PIPE, stderr=writer)
    os.close(writer)
    assert (done.returncode, done.stdout) == (0, b"stepped\n")


NOISY = """
import logging, pathlib, warnings
from trimtab.monitoring.terminal import Terminal

def library(name):
    logger = logging.getLogger(name)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    return logger.getChild("module")

early, terminal = library("early"), Terminal()
terminal.log_to(pathlib.Path("logs/driver.log"))
early.warning("from a library imported before")
library("late").warning("from a library imported after")
logging.getLogger("plain").error("from one with no handler")
warnings.warn("from a warning")
terminal.say("for the user")
terminal.log_to(pathlib.Path("logs/driver.log/inside-a-file"))
"""


def test_library_noise_goes_to_the_log_file(tmp_path):
    done = subprocess.run([sys.executable, "-c", NOISY], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.fullmatch(r"for the user\nwarning: can't write .*\n", done.stderr)
    logged = re.findall(r"from (.*)", (tmp_path / "logs" / "driver.log").read_text())
    assert logged == ["a library imported before", "a library imported after", "one with no handler", "a warning"]


def test_a_batch_that_differs_from_the_knob_is_explained_once_each_way(capsys):
    with Terminal() as terminal:
        for step, groups in enumerate((8, 11, 12, 3, 2), 1):
            terminal.step(StepRecord(step=step, time_s=step, groups=groups, batch_groups=8))
    larger, smaller = (line for line in capsys.readouterr().err.splitlines() if line.startswith("  .."))
    assert "step 2 took 11 groups, and batch_groups is 8: a step also takes" in larger
    assert "step 4 took 3 groups" in smaller


def test_each_sets_held_out_score_has_its_error(capsys):
    figures = {"step": 0, "reward_error": 0.02, "sums/reward": 0.25, "sums/reward_error": 0.04}
    with Terminal() as terminal:
        terminal.step(StepRecord(step=1, time_s=1.0, eval_reward_mean=0.5, eval=figures))
    assert "held-out reward 0.500 +/- 0.020, sums/reward 0.250 +/- 0.040" in capsys.readouterr().err
