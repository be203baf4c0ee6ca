import json

import pytest

from trimtab.config.settings import read_settings
from trimtab.data.tables import read_rows
from trimtab.errors import InputError

FILES = {
    "a.jsonl": lambda index, text: json.dumps({"prompt": text}, ensure_ascii=False),
    "a.csv": lambda index, text: text if index else "prompt",
    "a.toml": lambda index, text: f'key{index} = "{text}"',
}


def read(path):
    return read_settings(path) if path.suffix == ".toml" else read_rows(path)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(("good_lines", "text"), [(50, "Café"), (50, "plain"), (20_000, "\ufffd or 二 is valid")])
def test_a_utf8_file_with_one_line_in_windows_1252_is_refused_by_its_number(tmp_path, name, line_end, good_lines, text):
    lines = [FILES[name](index, text).encode() for index in range(good_lines + 3)]
    lines[good_lines] = FILES[name](good_lines, "Café").encode("cp1252")
    (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + line_end.join(lines))
    with pytest.raises(InputError, match=rf"line {good_lines + 1} is not UTF-8 text, near .*Caf\\xe9.*as UTF-8"):
        read(tmp_path / name)


@pytest.mark.parametrize(("text", "encoding"), [("£5", "cp1252"), ("Сколько будет", "cp1251"), ("二加二", "gbk")])
def test_a_code_page_is_never_guessed(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_bytes(f"prompt\n{text}\n".encode(encoding))
    with pytest.raises(InputError, match=r'line 2 is not UTF-8 text.*in Excel, as "CSV UTF-8"'):
        read_rows(tmp_path / "a.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_reads_the_same_in_each_of_its_forms(tmp_path, encoding):
    prompts = [*["What is two and two?"] * 1000, "£5 and €3", "Þetta er íslensk", "二加二 🙂"]
    (tmp_path / "a.tsv").write_bytes("\r\n".join(["prompt", *prompts]).encode(encoding))
    assert [row["prompt"] for row in read_rows(tmp_path / "a.tsv")] == prompts


def test_utf16_that_is_cut_inside_a_character_names_the_line(tmp_path):
    (tmp_path / "a.csv").write_bytes("prompt\na\nbc".encode("utf-16")[:-1])
    with pytest.raises(InputError, match="line 3 is not UTF-16"):
        read_rows(tmp_path / "a.csv")
