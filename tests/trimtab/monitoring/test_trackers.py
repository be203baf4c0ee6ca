"""Writes with the real TensorBoard and W&B, and reads their files back. W&B is only ever offline."""

import json
import struct
from contextlib import closing

import pytest

from tests.trimtab.monitoring.scraping import replay
from trimtab.config.job import Job, Monitor
from trimtab.monitoring.monitors import Monitors
from trimtab.records.step_record import StepRecord


@pytest.fixture
def board(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator", reason="needs the extra")
    return lambda: reader.EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0, "scalars": 0}).Reload()


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb", reason="needs the wandb extra")
    yield
    wandb.teardown()


def started(folder, said, **settings):
    monitors = Monitors(Monitor(**settings), said.append)
    monitors.start(folder, {"train": {"steps": 7}})
    return closing(monitors)


def test_tensorboard_gets_the_steps_and_the_changes(simulated, board, tmp_path):
    with started(tmp_path, said := [], tensorboard=True) as monitors:
        replay(simulated, monitors)
    events = board()
    assert said == [f"Logging to TensorBoard: {tmp_path / 'tensorboard'}"]
    assert [each.step for each in events.Scalars("ess")] == [step["step"] for step in simulated.steps]
    assert [each.value for each in events.Scalars("ess")] == pytest.approx([step["ess"] for step in simulated.steps])
    assert events.Scalars("ledger/trained")[-1].value == simulated.summary["groups"]["trained"]
    assert "sequence_ess" not in events.Tags()["scalars"]
    assert [each.step for each in events.Tensors("changes")] == [change["step"] for change in simulated.shown]
    assert simulated.shown[0]["message"].encode() in events.Tensors("changes")[0].tensor_proto.string_val[0]


def test_tensorboard_forgets_the_steps_lost_to_a_recovery_or_a_crash(board, tmp_path):
    for attempts in ([(1, 1), (2, 1), (3, 1), (2, 2), (3, 2), (4, 2)], [(4, 3), (5, 3)]):
        with started(tmp_path, [], tensorboard=True) as monitors:
            for step, attempt in attempts:
                monitors.step(StepRecord(step=step, faults=attempt))
    assert [(each.step, each.value) for each in board().Scalars("faults")] == [(1, 1), (2, 2), (3, 2), (4, 3), (5, 3)]


def test_tensorboard_gets_the_gain_only_where_it_was_measured_and_each_alarm_once(board, tmp_path):
    with started(tmp_path, [], tensorboard=True) as monitors:
        monitors.step(StepRecord(step=1, reward_gain=None, collapsed=False))
        for step in (2, 3):
            monitors.step(StepRecord(step=step, reward_gain=0.5, alarm="warning", alarm_cause=f"up {step} times"))
    events = board()
    assert [each.step for each in events.Scalars("reward_gain")] == [2, 3]
    assert [each.value for each in events.Scalars("alarm/warning")] == [0, 1, 1]
    assert [each.tensor_proto.string_val[0].strip() for each in events.Tensors("alarms")] == [b"warning: up 2 times"]


def test_a_log_that_cannot_be_opened_warns_once(simulated, board, tmp_path):
    (tmp_path / "tensorboard").write_text("a file, where the folder should go")
    with started(tmp_path, said := [], tensorboard=True) as monitors:
        replay(simulated, monitors)
    assert len(said) == 1
    assert said[0].startswith("warning: TensorBoard logging failed")


def wandb_records(path):
    """The file is a LevelDB log: after a 7-byte header, blocks of 32 KiB that hold records, whole or in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""
        if (left := -at % 32768) < 7:
            at += left


def test_wandb_gets_the_settings_and_every_step_even_when_steps_go_back(simulated, offline_wandb, tmp_path):
    with started(tmp_path, said := [], wandb="trials") as monitors:
        replay(simulated, monitors)
        monitors.step(simulated.records.steps[4])
    assert said == [f"Logging to Weights & Biases: {tmp_path / 'wandb'}"]
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    logged = list(wandb_records(path))
    run = next(record.run for record in logged if record.HasField("run"))
    assert (run.project, run.display_name) == ("trials", tmp_path.name)
    assert run.run_id == (tmp_path / "wandb" / "run-id").read_text()
    assert {item.key: json.loads(item.value_json) for item in run.config.update}["train"] == {"steps": 7}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in logged
        if record.HasField("history")
    ]
    expected = [(step["step"], step["ess"]) for step in [*simulated.steps, simulated.steps[4]]]
    assert [(row["step"], row["ess"]) for row in rows if "ess" in row] == expected
    assert [row["step"] for row in rows if "change" in row] == [change["step"] for change in simulated.shown]


def test_no_tracker_gets_the_text_of_a_job(offline_wandb, board, tmp_path):
    text = "confidential"
    data = {"system_prompt": text, "prompt_format": text, "chat_template_kwargs": {text: 1}, "mix": [{"path": text}]}
    job = Job(
        model={"name": f"/{text}/tiny"},
        data=data,
        rollout={"stop": [text]},
        algorithm={"preset": "dapo", "advantage": f"/{text}/own.py:ranked"},
        cluster={"address": text},
    )
    with closing(Monitors(Monitor(wandb="trials", tensorboard=True), print)) as monitors:
        monitors.start(tmp_path, job.model_dump())
        monitors.step(StepRecord(step=1, ess=0.5, rewards={"note": text}))
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in written if text.encode() in path.read_bytes()] == []
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    run = next(record.run for record in wandb_records(path) if record.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    assert (config["model"]["name"], config["train"]["adam_betas"]) == ("tiny", [0.9, 0.999])
    assert (config["algorithm"]["preset"], config["algorithm"]["advantage"]) == ("dapo", "own.py:ranked")
