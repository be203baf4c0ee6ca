"""What is deleted, and what never is."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.trimtab.live.checkpoints.folders import progress_at, write_checkpoint
from trimtab.config.job import Train, load_job
from trimtab.live.checkpoints.kept_models import KeptModels
from trimtab.live.checkpoints.own_files import MANIFEST, new_draft
from trimtab.live.checkpoints.store import CheckpointStore
from trimtab.live.final_model import ModelKeeper


def texts(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_good_checkpoint_is_spared_however_far_the_healthy_step_trails(tmp_path):
    store = CheckpointStore(tmp_path, 1, print)
    for step in range(10, 101, 10):
        write_checkpoint(store, progress_at(step), healthy_step=step - 25)
        assert len(store.paths()) <= 3
    assert 40 <= store.last_good(75).progress.step <= 75


def test_guards_dont_take_the_place_of_the_checkpoints_that_were_asked_for(tmp_path):
    store = CheckpointStore(tmp_path, 3, print)
    for step in range(10, 181, 10):
        write_checkpoint(store, replace(progress_at(step), is_guard=step % 50 > 0), healthy_step=step - 25)
    assert ({50, 100, 150, 180} <= set(store.steps()), len(store.steps()) <= 6) == (True, True)


@pytest.mark.parametrize("dip", [{"collapse": "it fell"}, {"doubted_steps": 2}])
def test_a_checkpoint_from_a_dip_that_passed_is_not_the_good_one(tmp_path, dip):
    store = CheckpointStore(tmp_path, 1, print)
    for step, health, healthy_step in ((10, {}, 5), (20, dip, 12), (30, {}, 25)):
        write_checkpoint(store, progress_at(step, **health), healthy_step=healthy_step)
    assert store.last_good(25).progress.step == 10


def test_a_users_files_outlast_the_checkpoints_that_they_are_in_or_beside(tmp_path):
    store, folder = CheckpointStore(tmp_path, 1, print), tmp_path / "checkpoints"
    write_checkpoint(store, progress_at(1))
    put(folder, {"step-000001/converted/model.gguf": "a", "upload.part/data": "b", "20260101.part/data": "c"})
    put(new_draft(folder), {"tensors": "left by a crash"})
    write_checkpoint(store, progress_at(2))
    assert store.steps() == [2]
    store.remove_all()
    kept = {"step-000001.kept-1/converted/model.gguf": "a", "upload.part/data": "b", "20260101.part/data": "c"}
    assert texts(folder) == kept


@pytest.fixture
def save(job, tmp_path):
    """Saves the final model of a step in the folder `run`."""

    def save(step):
        async def save_model(folder, merge_lora, may_linger):
            put(folder, {"model.safetensors": str(step), "config.json": "{}"})
            return lambda: asyncio.sleep(0)

        writer, run = SimpleNamespace(save_model=save_model, save_pretrained=lambda folder: None), tmp_path / "run"
        asyncio.run(ModelKeeper(load_job(job), writer, writer, run, None, print).save_final(step))

    return save


def test_a_new_model_replaces_only_the_files_that_the_last_one_wrote(save, tmp_path):
    run, backups = tmp_path / "run", {"model.old/model.safetensors": "0", "model.part/data": "half a copy"}
    save(1)
    put(run, backups | {"model/README.md": "mine", "model/config.json": "edited"})
    save(2)
    save(3)
    kept = {"model.kept-1/README.md": "mine", "model.kept-1/config.json": "edited"}
    assert texts(run) == backups | kept | {"model/model.safetensors": "3", "model/config.json": "{}"}


def test_a_model_that_is_a_link_is_from_a_later_step_or_has_no_manifest_loses_nothing(save, tmp_path):
    run = tmp_path / "run"
    save(1)
    (run / "model").rename(tmp_path / "other-disk")
    (run / "model").symlink_to(tmp_path / "other-disk")
    save(9)
    save(5)
    assert texts(tmp_path / "other-disk")["model.safetensors"] == "1"
    assert texts(run)["model.before-rollback-1/model.safetensors"] == "9"
    (run / "model" / MANIFEST).unlink()
    put(run, {"model/README.md": "mine"})
    save(6)
    assert texts(run / "model.kept-2") == {"README.md": "mine"}


def test_only_a_whole_score_of_the_present_held_out_set_chooses_the_best_model_or_removes_one(tmp_path):
    kept = KeptModels(tmp_path)

    def score(step, reward, **more):
        with (tmp_path / "evals.jsonl").open("a") as evals:
            print(json.dumps({"step": step, "last_step": step, "reward_mean": reward, **more}), file=evals)
        if kept.is_due(step, Train(), evaluated=True):
            put(kept.path(step), {"model.safetensors": "weights"})
            kept.mark(kept.path(step), step, Train())
        kept.prune([])
        return kept.best(kept.steps())

    assert score(1, 0.3) == 1
    put(kept.path(1), {"notes.txt": "mine"})
    assert (score(2, 1.0, partial=True), score(3, 0.5), kept.steps()) == (1, 3, [3])
    assert texts(tmp_path / "models/step-000001.kept-1") == {"notes.txt": "mine"}

    kept.keep_for_good()
    (tmp_path / "resumes.jsonl").write_text(json.dumps({"step": 3, "comparable": False, "evals": 3}))
    assert (score(3, 0.1), score(4, 0.2), score(5, 0.9), kept.steps()) == (3, 4, 5, [3, 5])
