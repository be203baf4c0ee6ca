import numpy as np
import pytest

from trainer.distance import Response, Start
from trimtab.cluster.start_file import StartFile

RESPONSES = [Response(np.arange(size + 2, dtype=np.int32), np.arange(size) % 2 == 0) for size in (1, 3)]
START = Start(RESPONSES, 0.6, *np.random.default_rng(0).random((3, 3, 500)))


def test_a_start_is_read_back_until_it_is_replaced(tmp_path):
    file = StartFile(tmp_path, pytest.fail)
    assert file.read() is None
    file.replace(START)
    np.testing.assert_equal(vars(file.read()), vars(START))
    file.replace(None)
    assert file.read() is None


@pytest.mark.parametrize("damage", [lambda _: b"", lambda whole: whole[:900], lambda x: x[:5000] + b"?" + x[5001:]])
def test_a_damaged_file_reads_as_missing_and_says_so(tmp_path, damage):
    said = []
    file = StartFile(tmp_path, said.append)
    file.replace(START)
    (tmp_path / "start.npz").write_bytes(damage((tmp_path / "start.npz").read_bytes()))
    assert file.read() is None
    assert "kl_from_start won't be measured" in said[0]
