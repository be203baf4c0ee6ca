"""Streams the rows of a Hugging Face dataset, from the hub or from a folder laid out like one.

A dataset's scripts are never run. Parquet that has been loaded once also loads offline, but CSV and JSON don't.
"""

import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from trimtab.data.columns import Row, listed
from trimtab.data.size_limits import MIB, PROMPT_DATA
from trimtab.data.tables import SUFFIXES, stream_rows
from trimtab.errors import InputError

BATCH_ROWS = 256
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".lz4": "lz4"}
SAVED_TO_DISK = ("state.json", "dataset_dict.json")
READER_OPTIONS = ("field", "names", "column_names", "skiprows")
"""If a dataset's card sets one of these, only the `datasets` library knows how to read its files."""


def hub_rows(source: str, subset: str | None, split: str | None) -> Iterator[Row]:
    try:
        yield from _rows(source, subset, split)
    except InputError:
        raise
    except Exception as error:  # the library and the hub's client raise many kinds of error
        said = f"{error} {error.__cause__ or ''}".partition("Example of usage")[0]
        cause = " ".join(said.split())[:500] or type(error).__name__
        hint = "; set data.subset to one of them" if "Config" in cause and "vailable" in cause else ""
        raise InputError(f"can't load the dataset {source}: {cause}{hint}") from error


def _rows(source: str, subset: str | None, split: str | None) -> Iterator[Row]:
    datasets = _library()
    local = Path(source).is_absolute()
    if local and any((Path(source) / name).is_file() for name in SAVED_TO_DISK):
        if subset:
            raise InputError(f"{source} was written by save_to_disk, and has no subsets to choose from")
        saved = datasets.load_from_disk(source)
        splits = saved if isinstance(saved, dict) else {split or "train": saved}
        return _table_rows(splits, split, source)
    builder = datasets.load_dataset_builder(source, subset)
    if files := builder.config.data_files:
        split = _choose_split(files, split, source)
        if _read_here(files[split], builder.config, local):
            return _file_rows(files[split], source)
    builder.download_and_prepare()
    return _table_rows(builder.as_dataset(), split, source)


def _library() -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # don't report usage
    datasets.config.USE_PARQUET_EXPORT = False  # it asks a second host, which mirrors of the hub don't provide
    datasets.disable_progress_bars()
    return datasets


def _choose_split(splits: Collection[str], split: str | None, source: str) -> str:
    names = [str(name) for name in splits]
    default = names[0] if len(names) == 1 else "train"
    chosen = split or default
    if chosen not in names:
        raise InputError(f"{source} has no split {chosen!r}; set data.split to one of {listed(names)}")
    return chosen


def _read_here(files: list[str], config: Any, local: bool) -> bool:
    """Says whether to use our own readers, because `datasets` would turn the answers 007 and 1.10 into 7 and 1.1.

    Parquet from the hub is left to `datasets`, which keeps its types and caches it for offline runs.
    """
    readable = [suffix for suffix in SUFFIXES if local or suffix != ".parquet"]
    no_options = not any(getattr(config, option, None) for option in READER_OPTIONS)
    return no_options and all(_format_of(file) in readable for file in files)


def _format_of(file: str) -> str:
    """Returns `.csv` for both `train.csv` and `train.csv.gz`."""
    name = Path(file.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def _file_rows(files: list[str], source: str) -> Iterator[Row]:
    downloads = _library().DownloadManager()
    paths = [Path(file if Path(file).is_absolute() else downloads.download(file)) for file in files]
    PROMPT_DATA.check(source, size_bytes=sum(path.stat().st_size for path in paths))
    for file, path in zip(files, paths, strict=True):
        if compression := COMPRESSIONS.get(Path(file).suffix.lower()):
            yield from _unpacked_rows(path, compression, Path(file).stem)
        else:
            yield from stream_rows(path, PROMPT_DATA, Path(file).suffix)


def _unpacked_rows(path: Path, compression: str, name: str) -> Iterator[Row]:
    import fsspec

    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
        unpacked = Path(scratch) / name
        with fsspec.filesystem("file").open(path, compression=compression) as source, unpacked.open("wb") as target:
            while chunk := source.read(MIB):
                PROMPT_DATA.check(path, size_bytes=target.tell())
                target.write(chunk)
        yield from stream_rows(unpacked, PROMPT_DATA)


def _table_rows(splits: dict[str, Any], split: str | None, source: str) -> Iterator[Row]:
    table = splits[_choose_split(splits, split, source)]
    PROMPT_DATA.check(source, table.data.nbytes, len(table))
    for batch in table.iter(BATCH_ROWS):
        for cells in zip(*batch.values(), strict=True):
            yield dict(zip(batch, cells, strict=True))
