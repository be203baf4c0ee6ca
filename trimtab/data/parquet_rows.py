"""Streams the rows of a Parquet file.

pyarrow does the reading, but has no size limits, and 500 bytes of Parquet can unpack to 100 GiB.
The sizes in the footer are checked first. They count a string in a column's dictionary once, however many rows use it,
so each batch is sized for the longest such string, and the unpacked bytes are counted too.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.data import size_limits
from trimtab.data.columns import Row
from trimtab.data.size_limits import GIB, MAX_DEPTH, MAX_ROW_BYTES, MIB, TableLimit
from trimtab.errors import InputError

MAX_EXPANSION = 1000
ALWAYS_ALLOWED_BYTES = GIB
BATCH_BYTES = 16 * MIB
BATCH_ROWS = 2048
VALUE_BYTES = 8  # the least that a value is counted as


def parquet_rows(path: Path, limit: TableLimit) -> Iterator[Row]:
    import pyarrow

    try:
        for batch in _batches(path, limit):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        if "deeply nested" in str(error):
            raise size_limits.too_deep(path) from None
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _batches(path: Path, limit: TableLimit) -> Iterator[Any]:
    allowed_bytes = min(limit.max_bytes, max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size))
    bomb = InputError(
        f"{path} unpacks to more than {size_limits.in_units(allowed_bytes)}, the limit for a file of its size"
    )
    with _open(path) as file:
        _check_shape(file, path, limit)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        declared = [_declared_bytes(group, file.schema) for group in groups]
        if sum(declared) > allowed_bytes:
            raise bomb
        unpacked = 0
        for index, group in enumerate(groups):
            if not group.num_rows:
                continue
            mean_bytes = declared[index] // group.num_rows
            if mean_bytes > MAX_ROW_BYTES:
                raise size_limits.too_large(f"{path}: a row", MAX_ROW_BYTES)
            widest_bytes = mean_bytes + _dictionary_bytes(path, file.metadata, index)
            if widest_bytes > allowed_bytes:
                raise bomb
            batch_rows = max(1, min(BATCH_ROWS, BATCH_BYTES // (widest_bytes + 1)))
            for batch in file.iter_batches(batch_rows, row_groups=[index], use_threads=False):
                unpacked += batch.nbytes
                if unpacked > allowed_bytes:
                    raise bomb
                _check_rows(batch, path)
                yield batch


def _open(path: Path, **options: Any) -> Any:
    import pyarrow.parquet

    # Without a buffer, pyarrow would read a whole row group into memory at once.
    return pyarrow.parquet.ParquetFile(path, buffer_size=MIB, pre_buffer=False, **options)


def _check_shape(file: Any, path: Path, limit: TableLimit) -> None:
    limit.check(path, rows=file.metadata.num_rows)
    size_limits.check_columns(path, file.metadata.num_columns)
    level = list(file.schema_arrow.types)
    for _ in range(MAX_DEPTH):
        level = [kind.field(index).type for kind in level for index in range(kind.num_fields)]
    if level:
        raise size_limits.too_deep(path)


def _check_rows(batch: Any, path: Path) -> None:
    if batch.nbytes > MAX_ROW_BYTES and any(batch.slice(row, 1).nbytes > MAX_ROW_BYTES for row in range(len(batch))):
        raise size_limits.too_large(f"{path}: a row", MAX_ROW_BYTES)


def _declared_bytes(group: Any, schema: Any) -> int:
    total = 0
    for index in range(group.num_columns):
        chunk = group.column(index)
        value_bytes = max(VALUE_BYTES, schema.column(index).length)
        total += max(chunk.total_uncompressed_size, chunk.num_values * value_bytes)
    return total


def _dictionary_bytes(path: Path, metadata: Any, index: int) -> int:
    """Estimates a row's size if each of its strings were the longest in that column's dictionary."""
    import pyarrow.compute

    group = metadata.row_group(index)
    chunks = [group.column(column) for column in range(group.num_columns)]
    packed = [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page]
    # Reading one row in dictionary form loads the dictionaries without expanding them.
    with _open(path, metadata=metadata, read_dictionary=[chunk.path_in_schema for chunk in packed]) as file:
        first = next(file.iter_batches(1, row_groups=[index], use_threads=False), None)
    columns = first.columns if first else []
    leaves = [leaf for column in columns for leaf in _leaves(column)]
    total = 0
    for leaf, chunk in zip(leaves, chunks, strict=False):
        if chunk.physical_type == "BYTE_ARRAY" and hasattr(leaf, "dictionary"):
            longest = pyarrow.compute.max(pyarrow.compute.binary_length(leaf.dictionary)).as_py() or 0
            values_in_a_row = max(len(leaf), chunk.num_values // group.num_rows)
            total += longest * values_in_a_row
    return total


def _leaves(array: Any) -> Iterator[Any]:
    import pyarrow

    array = getattr(array, "storage", array)
    if pyarrow.types.is_struct(array.type):
        for field in array.flatten():
            yield from _leaves(field)
    elif array.type.num_fields:
        yield from _leaves(array.values)
    else:
        yield array
