"""Reading logs: each framework's keys, and the ways in which files get saved and damaged."""

import gzip
import json
import signal
import textwrap
import tracemalloc

import pytest

from tests.trimtab.advise.logs import (
    RAY,
    STALENESS,
    advise,
    areal_log,
    by_code,
    openrlhf_log,
    prime_log,
    skyrl_log,
    slime_log,
    timed,
    trl_log,
    verl_fields,
    verl_line,
    verl_log,
)
from tests.trimtab.commands import ROOT, Command, trimtab
from trimtab.advise import words
from trimtab.advise.advice import Hints
from trimtab.advise.sources import Log
from trimtab.errors import InputError

FIELDS = verl_fields(gen=30.5, old_log_prob=2.0, update_actor=10.0, update_weights=5.0, step=48.0)
SECONDS = {"sampling": 30.5, "training": 12.0, "weight_sync": 5.0}
CLEAN = verl_log(FIELDS)
CLUTTER = (
    f"{RAY}{{'trainer': {{'save_freq': -1, 'timing': 'step: 3',\n"
    "WARNING: timing_s/param_sync: 999.0 seconds\n"
    f"{RAY}step:0 - val-core/gsm8k/acc/mean@1:0.5\n"
    "Training Progress:   3%|█▏  | 1/30 [02:30<1:12:30, 150.00s/it]\r"
)


def public_log(name):
    path = ROOT.parent / "shared" / "data" / "logs" / name
    if not path.exists():
        pytest.skip(f"{name} is public data that the repository doesn't hold")
    return path


def test_weight_sync_is_found_where_the_wait_alone_would_ask_for_samplers():
    result = advise(public_log("verl_async.log"), trainers=1, samplers=1)
    assert (result["framework"], result["steps"], result["bottleneck"]) == ("verl", 29, "weight_sync")
    assert timed(result) == pytest.approx({"sampling": 57.4, "training": 25.8, "weight_sync": 65.7}, abs=0.1)
    assert list(by_code(result)) == ["faster_sync", "sync_less_often", "overlap"]


def test_a_2024_log_is_synchronous_and_gets_an_estimate_for_going_asynchronous():
    result = advise(public_log("verl_2024_sync.log"), trainers=8)
    assert (result["mode"], result["steps"], result["bottleneck"]) == ("synchronous", 40, "training")
    assert result["seconds"]["weight_sync"] is None
    advice = by_code(result)["go_asynchronous"]
    assert 1 < advice["speedup"] < advice["speedup_limit"] == pytest.approx(67.0 / 48.5, abs=0.01)


def test_an_idle_server_has_no_load():
    result = advise(public_log("vllm_idle.prom"))
    assert (result["framework"], result["bottleneck"], result["advice"]) == ("vllm", None, [])
    assert "no load" in result["findings"][0]


@pytest.mark.parametrize("name", ["verl_async.log", "verl_2024_sync.log", None])
def test_a_raw_log_gives_the_same_result_as_the_clean_one(saved, name):
    clean = public_log(name).read_text() if name else CLEAN
    lines, expected = clean.splitlines(keepends=True), advise(saved(clean))
    unfinished = lines[-1].replace(" step:", " step:9", 1)
    for cut_at in range(20, unfinished.rindex(":"), len(unfinished) // 23):
        crash = "".join(CLUTTER + line for line in lines[:4]) + lines[4][:cut_at]
        assert advise(saved(crash + "".join(lines[2:]) + unfinished[:cut_at])) | {"warnings": []} == expected


def test_steps_that_were_run_again_replace_the_first_attempt(saved):
    result = advise(saved(verl_log(FIELDS | {"timing_s/gen": 1.0}, steps=2) + CLEAN))
    assert timed(result) == SECONDS
    assert result["warnings"] == ["The log repeats steps 1, 2, as after a restart. Only the last attempt was read."]


def test_a_line_with_fewer_keys_is_not_cut_if_the_run_goes_on(saved):
    assert advise(saved(verl_line(0, FIELDS) + verl_log(FIELDS | {"perf/mfu": 0.3})))["steps"] == 7


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "powershell": lambda text: (CLUTTER + "\n" + text).replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "emptied under its writer": lambda text: b"\0" * 10_001 + text.encode(),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "timestamps": lambda text: "".join(f"2026-01-02 03:04:05,678 - INFO - {x}\n" for x in text.splitlines()),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "no final newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
    "cut gzip": lambda text: gzip.compress(text.encode())[:-8],
}
FORMATS = {
    "verl": CLEAN,
    "verl numpy": verl_log({key: f"np.float64({value})" for key, value in FIELDS.items()}),
    "verl json": "".join(json.dumps({"step": step, "data": FIELDS}) + "\n" for step in range(6)),
    "prime-rl": prime_log(30.5, 12.0, 5.0),
    "slime": slime_log(train_wait=35.5, train=12.0, update_weights=5.0),
    "areal": areal_log(rollout=30.5, train_step=12.0, update_weights=5.0),
    "openrlhf": openrlhf_log(generation=30.5, make_experience=2.0, ppo_train=10.0, broadcast=5.0, step_total=47.5),
    "skyrl": skyrl_log(generate=30.5, train_critic_and_policy=12.0, sync_weights=5.0, step=47.5),
    "trl": trl_log({"perf/rollout_wait_s": 30.5, "perf/fwd_bwd_s": 12.0, "perf/weight_sync_s": 5.0}),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("how", SAVED_AS)
def test_a_log_reads_the_same_however_it_was_saved(saved, name, how):
    result = advise(saved(SAVED_AS[how](FORMATS[name])))
    assert (result["framework"], result["steps"], timed(result)) == (name.split()[0], 6, SECONDS)
    assert bool(result["warnings"]) == (how == "cut gzip")


def test_a_line_that_is_not_text_is_named_and_none_of_its_numbers_is_read(saved):
    lines = CLEAN.encode().splitlines(keepends=True)
    lines[2] = lines[2].replace(b"timing_s/gen:", b"timing_s/gen:9\xff")
    result = advise(saved(b"".join(lines)))
    assert (result["steps"], timed(result)) == (5, SECONDS)
    assert any(warning.startswith("Line 3 is not valid text") for warning in result["warnings"])


def test_a_log_that_turns_to_utf16_is_refused_with_the_line_and_the_remedy(saved):
    with pytest.raises(InputError, match=r"Line 2 is not valid text.*save the log as UTF-8"):
        advise(saved(b"starting\n" + CLEAN.encode("utf-16-le")))


def wrapped(text, width, strip):
    rows = (line[start : start + width] for line in text.splitlines() for start in range(0, len(line), width))
    return "".join((row.rstrip() if strip else row) + "\n" for row in rows)


@pytest.mark.parametrize("name", ["verl", "verl numpy", "slime", "areal", "trl"])
@pytest.mark.parametrize("strip", [False, True])
def test_lines_wrapped_at_any_width_read_as_whole_lines(saved, name, strip):
    text = FORMATS[name].replace("\x1b[36m", "").replace("\x1b[0m", "")
    expected = advise(saved(text))
    for width in range(20, 90):
        assert advise(saved(wrapped(text, width, strip))) == expected, width


@pytest.mark.parametrize("name", ["verl_async.log", "verl_2024_sync.log"])
def test_a_real_log_may_be_wrapped_with_its_colour_codes(saved, name):
    path = public_log(name)
    assert advise(saved(wrapped(path.read_text(), 80, strip=True))) == advise(path)


@pytest.mark.parametrize("indent", ["", "    ", RAY])
def test_lines_wrapped_between_words_read_as_whole_lines(saved, indent):
    for width in range(70, 90):
        lines = (textwrap.fill(line, width, subsequent_indent=indent) for line in CLEAN.splitlines())
        assert advise(saved("\n".join(lines))) == advise(saved(CLEAN)), width


@pytest.mark.parametrize("following", ["2026-01-02 03:04:05,678 - INFO - saved", "100%|###| 4/4", "12 of 30 done"])
def test_the_next_lines_digits_do_not_extend_a_number(saved, following):
    text = "".join(f"step:{n} - timing_s/gen:30 - timing_s/update_actor:12\n{following}\n" for n in range(6))
    assert timed(advise(saved(text))) == {"sampling": 30, "training": 12}


LINES = CLEAN.splitlines(keepends=True)
BROKEN = LINES[2].replace("update_actor", "upd\nWARNING: out of memory\nate_actor")
PARTLY_READ = {
    "cut end": (CLEAN[:-150], 5, "1 of 6 steps are cut off or incomplete, and were left out: step 6."),
    "broken line": (CLEAN.replace(LINES[2], BROKEN), 5, "were left out: step 3."),
    "lost lines": ("".join(LINES[:2] + LINES[4:]), 4, "skips 2 steps, after step 2."),
    "lost head": (CLEAN[80:], 5, "Left out 1 line"),
    "cut json": (FORMATS["verl json"][:-30], 5, "Left out 1 line"),
    "cut prime-rl": (FORMATS["prime-rl"][:-200], 5, "Left out 1 line"),
    "cut slime": (FORMATS["slime"][:-20], 5, "Left out 1 line"),
    "cut trl": (FORMATS["trl"][:-20], 5, "Left out 1 line"),
    "cut areal": (FORMATS["areal"].rpartition("update_weights")[0], 5, "were left out: step 6."),
    "two frameworks": (CLEAN + prime_log(1, 2, 3, steps=2), 6, "also has steps of a prime-rl run"),
    "untimed": (verl_log(FIELDS | {"timing_s/step": 475}), 6, "No timer that was read covers 90%"),
}


@pytest.mark.parametrize("name", PARTLY_READ)
def test_a_partly_read_log_gives_a_warning_in_the_terminal_too(saved, name):
    text, steps, warning = PARTLY_READ[name]
    result = advise(saved(text))
    assert (result["steps"], timed(result)) == (steps, SECONDS)
    assert warning in result["warnings"][0]
    assert words.report(result).startswith("Warning: " + result["warnings"][0][:40])


def test_a_run_that_logs_every_tenth_step_skips_nothing(saved):
    assert advise(saved("".join(verl_line(n, FIELDS) for n in (1, 10, 20, 30))))["warnings"] == []


def test_a_huge_log_is_not_held_in_memory(saved):
    path = saved(CLEAN + "x" * 60_000_000 + "\n" + verl_line(7, FIELDS))
    advise(path)  # so that imports aren't counted
    tracemalloc.start()
    steps, (_, peak_bytes) = advise(path)["steps"], tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert steps == 7
    assert peak_bytes < 30_000_000


@pytest.mark.parametrize("prefix", ["timing/", "timing(s)/", "timing_s/"])
def test_every_timer_counts_once_and_validation_is_set_apart(saved, prefix):
    phases = dict.fromkeys(["reward", "ref", "values", "adv", "update_critic", "update_actor", "save_checkpoint"], 2)
    inside_gen = {"generate_sequences": 3, "agent_loop/tool_calls/max": 3}
    result = advise(saved(verl_log(verl_fields(prefix=prefix, gen=4, testing=90, step=109, **phases, **inside_gen))))
    assert timed(result) == {"sampling": 4, "training": 10, "reward": 2, "checkpoint": 2}
    assert "Validation adds 90 s" in result["findings"][-1]
    assert (result["step_s"], result["bottleneck"]) == (19, "training")


@pytest.mark.parametrize("own_line", [True, False])
def test_the_fully_asynchronous_trainers_sync_is_found_in_both_of_its_places(saved, own_line):
    if own_line:
        text = verl_log(verl_fields(gen=5, update_actor=10, step=15)) + verl_log({"timing_s/param_sync": 20})
    else:
        text = verl_log(verl_fields({"timing_s/timing_s/param_sync": 20}, gen=5, update_actor=10, step=35))
    result = advise(saved(text))
    assert (result["steps"], result["step_s"], result["bottleneck"]) == (6, 35, "weight_sync")
    assert "async_training.trigger_parameter_sync_step" in by_code(result)["sync_less_often"]["settings"][0]


def test_nested_sync_timers_count_once(saved):
    result = advise(saved(verl_log(verl_fields(gen=5, update_actor=10, sync_rollout_weights=4, update_weights=3.9))))
    assert (result["mode"], result["seconds"]["weight_sync"]) == ("asynchronous", 4)


@pytest.mark.parametrize(
    ("staleness", "ranks", "samplers", "mode"),
    [
        (0, 8, None, "synchronous"),
        (1, 8, None, "colocated"),
        (1, 4, None, "asynchronous"),
        (0, 4, None, None),
        (0, 4, 4, "asynchronous"),
        (0, 4, 0, "synchronous"),
    ],
)
def test_the_v1_trainers_mode_is_named_only_on_evidence(saved, staleness, ranks, samplers, mode):
    eight_gpus = {"perf/total_num_tokens": 38400, "perf/time_per_step": 48, "perf/throughput": 100}
    fields = FIELDS | eight_gpus | {"global_seqlen/mean": 38400 / ranks, STALENESS: staleness}
    result = advise(saved(verl_log(fields)), samplers=samplers)
    assert result["mode"] == mode
    assert any("--samplers" in gap for gap in result["unknown"]) == (mode in (None, "asynchronous") and not samplers)


@pytest.mark.parametrize("value", ["nan", "inf", "-3", "1e999"])
def test_a_time_that_is_no_time_is_missing(saved, value):
    result = advise(saved(verl_log(FIELDS | {"timing_s/update_weights": value})))
    assert (result["seconds"]["weight_sync"], result["seconds"]["sampling"]) == (None, 30.5)


@pytest.mark.parametrize(
    "content",
    [
        "",
        CLUTTER,
        bytes(range(256)),
        verl_log(verl_fields(gen=0, update_actor=0)),
        '{"step": [], "data": {"timing_s/gen": "x"}, "time/wait_for_batch": null}',
        '{"time/step": ' + "[" * 100_000,
    ],
    ids=["empty", "no steps", "binary", "zeros", "wrong types", "nested"],
)
def test_a_file_without_timings_is_refused(saved, content):
    with pytest.raises(InputError, match="no step timings" if content else "is empty"):
        advise(saved(content))


def test_the_command_lists_the_formats_for_an_unknown_file_and_exits_2(saved):
    command = trimtab("advise", saved("hello"))
    assert (command.status, command.stdout) == (2, "")
    assert all(
        name in command.stderr for name in ("verl", "prime-rl", "TRL", "slime", "AReaL", "Weights & Biases", "vLLM")
    )


def test_a_missing_file_and_two_logs_are_refused(saved, tmp_path):
    with pytest.raises(InputError, match="No such file"):
        advise(tmp_path / "nowhere.log")
    with pytest.raises(InputError, match="one log"):
        advise([saved(CLEAN)] * 2)


def test_a_followed_log_may_grow_by_half_lines_and_be_rotated_or_overwritten(saved):
    path, line = saved(""), verl_line(1, FIELDS)
    log = Log(path, Hints())
    with path.open("a", buffering=1) as file:
        print(line[:80], end="", file=file, flush=True)
        assert (log.poll(), log.report()) == (False, None)
        file.write(line[80:] + verl_line(2, FIELDS))
    path.rename(path.with_suffix(".old"))
    saved(verl_line(3, FIELDS) + verl_line(4, FIELDS))
    assert (log.poll(), log.report().steps) == (True, 4)
    saved(verl_line(5, FIELDS))
    assert log.poll()
    report = log.finish()
    assert (report.steps, timed(report.as_result())) == (5, SECONDS)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_follow_reports_as_steps_arrive_and_ends_with_one_json_object(saved, stop):
    path = saved(CLEAN)
    command = Command("advise", path, "--follow", "--interval=0.05", "--json")
    try:
        assert any("The bottleneck is waiting for samples" in line for line in command.process.stderr)
        with path.open("a") as file:
            file.write(verl_line(7, FIELDS))
        assert any(line.startswith("7 steps") for line in command.process.stderr)
    finally:
        command.process.send_signal(stop)
    assert (command.wait().status, command.json["steps"]) == (0, 7)
