import os
import socket
import sys
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab.config.study_address import STUDY_VARIABLE, StudyAddress, take_password_off_command_line
from trimtab.errors import InputError
from trimtab.tuning.study import Study

WITH_SECRETS = [
    "postgresql:/me:hunter2@{place}/db",
    "postgresql:me:hunter2@{place}/db",
    "postgresql//me:hunter2@{place}/db",
    "postgresql:///me:hunter2@{place}/db",
    "postgresql:/me:hunter2://x@{place}/db",
    " postgresql://me:hunter2@{place}/db",
    "me:hunter2@{place}/db",
    "host=127.0.0.1 password=hunter2",
    "postgresql://127.0.0.1:hunter2/db",
    "postgresql://me@{place}/db?token=hunter2",
    "postgresql://me@{place}/db?sslmode=disable&auth=hunter2",
    "postgresql://me@{place}/db?password=a&hunter2=b",
    "postgresql://me@{place}/db?connect_timeout=1;pwd=hunter2",
    "postgresql://{place}/db?token=hunter2@{place}",
    "postgresql://me@{place}/db;token=hunter2",
    "postgresql://me:a%2Fhunter2@{place}/db",
    "postgresql://me:a/b?c#'\\\nhunter2@{place}/db",
    "postgresql+absent://me:hunter2@{place}/db",
    "sqlite:///a.db?timeout=1;hunter2/x",
]


@pytest.fixture
def place(monkeypatch):
    """A port on loopback that is ours, and refuses connections. It is the driver's default too."""
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        port = unanswered.getsockname()[1]
        monkeypatch.setenv("PGHOST", "127.0.0.1")
        monkeypatch.setenv("PGPORT", str(port))
        yield f"127.0.0.1:{port}"


@pytest.mark.parametrize("url", WITH_SECRETS)
def test_a_secret_is_in_no_error_log_or_file(url, place, tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError) as error:
        Study(StudyAddress.of(url.format(place=place)), "s", None)
    assert "hunter2" not in f"{error.value}{capfd.readouterr()}{caplog.text}"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("url", WITH_SECRETS)
def test_a_secret_leaves_the_command_line(url, monkeypatch):
    restarts = []
    monkeypatch.setattr(sys, "orig_argv", ["python", "trimtab", "tune", "--study", url, "--json"])
    monkeypatch.setattr(os, "execve", lambda _, arguments, names: restarts.append((arguments, names[STUDY_VARIABLE])))
    take_password_off_command_line()
    assert restarts == [(["python", "trimtab", "tune", "--json"], url)]


@given(st.text(":/@?&;#%=\\'\" \n[]aé", max_size=4), st.sampled_from([str, quote]))
def test_no_part_of_a_password_is_shown_whatever_its_characters(odd, written):
    address = StudyAddress.of(f"postgresql://me:{written(f'hunter{odd}horse')}@127.0.0.1/db")
    shown = f"{address} {address!r} {address.fault} {address.scrubbed(repr(f'hunter{odd}horse'))}"
    assert "hunter" not in shown
    assert "horse" not in shown


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (
            "postgresql://me:pw@[::1]:5432/db?sslmode=require&token=t",
            "postgresql://me:***@[::1]:5432/db?sslmode=require&token=***",
        ),
        ("postgresql://me@corp:pw@127.0.0.1/db", "postgresql://me@corp:***@127.0.0.1/db"),
        ("postgresql://me@/db?host=/sockets", "postgresql://me@/db?host=/sockets"),
        ("/runs/10:30/me@corp/lr=1e-4.db", "sqlite:////runs/10:30/me@corp/lr=1e-4.db"),
    ],
)
def test_the_rest_of_an_address_is_shown(given, shown):
    assert (str(StudyAddress.of(given)), StudyAddress.of(given).fault) == (shown, None)
