"""The folder's lock is a plain flock, which is what `trimtab report` probes and what earlier releases take."""

import fcntl
import threading

import pytest

from trimtab.errors import InputError
from trimtab.run_folder import lock


def test_the_lock_excludes_a_plain_flock_and_its_file_outlasts_it(tmp_path):
    taken = lock(tmp_path)
    with (tmp_path / "lock").open("rb") as probe:
        with pytest.raises(BlockingIOError):
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
        (closer := threading.Thread(target=taken.close)).start()
        closer.join()
        fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert [path.name for path in tmp_path.iterdir()] == ["lock"]
        with pytest.raises(InputError, match="another run is using"):
            lock(tmp_path)


def test_a_run_waits_for_a_reports_probe(tmp_path):
    with (tmp_path / "lock").open("w") as probe:
        fcntl.flock(probe, fcntl.LOCK_SH)
        threading.Timer(0.1, probe.close).start()
        lock(tmp_path).close()
