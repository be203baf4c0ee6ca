import pytest

from trimtab.config.job import Job
from trimtab.config.settings import read_settings, validated
from trimtab.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_settings_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "a.toml").write_bytes('[data]\r\npath = "café.csv"\r\n'.encode(encoding))
    assert read_settings(tmp_path / "a.toml") == {"data": {"path": "café.csv"}}


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("path = \u201ca.csv\u201d", "straight quotes"),
        ("steps\u00a0= 1", "special space"),
        ('path = "C:\\data\\a.csv"', "single quotes"),
        ("shuffle = True", "lower case"),
        ("rate = 0,5", "without commas"),
        ("path = a.csv", "in quotes"),
    ],
)
def test_a_slip_is_shown_with_its_fix(tmp_path, line, fix):
    (tmp_path / "a.toml").write_text(f"[data]\n{line}\n", encoding="utf-8")
    with pytest.raises(InputError, match=f"line 2.*{line[:4]}.*{fix}"):
        read_settings(tmp_path / "a.toml")


def test_an_empty_value_is_explained_in_a_sentence():
    with pytest.raises(InputError, match="name is '', but it should have at least 1 character"):
        validated(Job, {"model": {"name": ""}}, "job.toml")
