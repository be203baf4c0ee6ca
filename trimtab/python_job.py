"""Writes a job that was given as a dict, with datasets and functions in it, as the files that a run reads."""

import contextlib
import hashlib
import io
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from trimtab.errors import InputError

CODE_AS_A_WHOLE = ("environment.tools", "environment.factory")
"""A list or a dict of functions is one value for these keys."""
LOADER = '''"""Loads what was given to `trimtab.run` in a dict."""

import pickle
import sys
from pathlib import Path

sys.path += {folders!r}
given = pickle.loads(Path(__file__).with_name({name!r}).read_bytes())
'''


@contextlib.contextmanager
def job_file(job: Mapping[str, Any], inputs: Path) -> Iterator[str]:
    """The file is in the working folder, from which relative paths are taken. `inputs` outlasts it, for a resume."""
    try:
        text = tomlkit.dumps(_plain(job, "", inputs))
    except (TypeError, OSError) as error:
        raise InputError(f"the job can't be written out: {error}") from error
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=".", prefix=".trimtab-", suffix=".toml") as file:
        file.write(text)
        file.flush()
        yield file.name


def _plain(value: Any, key: str, inputs: Path) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if hasattr(value, "to_parquet"):
        try:
            value.to_parquet(content := io.BytesIO())
        except (ValueError, TypeError, NotImplementedError) as error:
            raise InputError(f"{key} can't be saved as Parquet; give each column one type: {error}") from error
        digest = hashlib.sha256(content.getbuffer()).hexdigest()[:16]
        return str(_kept(inputs / f"data_{digest}.parquet", content.getvalue()))
    if callable(value) or key in CODE_AS_A_WHOLE:
        return _in_its_own_file(value) or _pickled(value, key, inputs)
    if isinstance(value, Mapping):
        given = {name: each for name, each in value.items() if each is not None}
        return {name: _plain(each, f"{key}.{name}".lstrip("."), inputs) for name, each in given.items()}
    return [_plain(each, key, inputs) for each in value] if isinstance(value, list | tuple) else value


def _in_its_own_file(code: Any) -> str | None:
    """A script isn't imported again, as that would run it."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    name, file = getattr(code, "__name__", ""), getattr(module, "__file__", None) or ""
    is_importable = module and module.__name__ != "__main__" and getattr(module, name, None) is code
    return f"{file}:{name}" if is_importable and file.endswith(".py") else None


def _pickled(code: Any, key: str, inputs: Path) -> str:
    """The name follows the code and not its notebook's cell, so a resume can tell whether a reward has changed."""
    import cloudpickle
    from datasets.fingerprint import Hasher

    try:
        name = f"code_{Hasher.hash(code)}.pickle"
        _kept(inputs / name, cloudpickle.dumps(code))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"{key} can't be sent to the run's processes ({error}); define it in a file") from error
    paths = (Path(each).absolute() for each in sys.path)
    folders = [str(path) for path in paths if not any(map(path.is_relative_to, (sys.prefix, sys.base_prefix)))]
    loader = LOADER.format(folders=folders, name=name)
    return f"{_kept((inputs / name).with_suffix('.py'), loader.encode())}:given"


def _kept(file: Path, content: bytes) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    (draft := file.with_suffix(".part")).write_bytes(content)  # a run may be reading the file
    return draft.replace(file)
