"""Saves and loads the trainer's state in `torch.distributed.checkpoint`'s format, which suits any number of ranks."""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainer.buckets import fingerprint, layouts_of
from trainer.internals import checkpoint_file_prefix
from trainer.shards import Shard, rows_of


class Written(NamedTuple):
    """What one rank has written, for `write_index`."""

    items: list[Any]
    places: list[Any]
    checksum: int


class _Planner(NamedTuple):
    """The one method of a `SavePlanner` that a writer calls."""

    tensors: dict[str, Tensor]

    def resolve_data(self, item: Any) -> Tensor:
        return self.tensors[item.index.fqn]


class Snapshot:
    """One rank's state as it was at the end of a step, which another thread can write while the next step runs.

    It copies nothing at first, because the passes don't change the state. Call `detach` before anything that does.
    Writing takes no collective, so the ranks may change roles meanwhile.
    """

    def __init__(self, shard: Shard, shapes: Mapping[str, torch.Size], rank: int, ranks: int) -> None:
        self._live = {key: rows for key, rows in shard.items() if rows.numel() and (rank == 0 or rows.dim())}
        self._copies: dict[str, Tensor] = {}
        self._files = layouts_of(self._live.items())
        self._shapes = shapes
        self._rank = rank
        self._ranks = ranks
        self._lock = threading.Lock()

    @property
    def attached_bytes(self) -> int:
        with self._lock:
            return sum(rows.nbytes for rows in self._live.values())

    def detach(self) -> None:
        """Copy whatever is still unwritten to host memory. A caller that is short of room waits for `write` instead."""
        for key in list(self._live):
            self._copy(key)

    def abandon(self) -> None:
        with self._lock:
            self._live = {}
            self._copies = {}

    def write(self, folder: str) -> Written:
        """Write this rank's files. Raises OSError if that fails."""
        from torch.distributed.checkpoint import FileSystemWriter, SavePlan

        writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
        items = []
        places = []
        checksum = 0
        with _as_disk_error():
            try:
                for number, layout in enumerate(self._files):
                    for key, _ in layout:
                        self._copy(key)
                    tensors = {key: self._copies.pop(key) for key, _ in layout}
                    planner: Any = _Planner(tensors)
                    prefix = checkpoint_file_prefix(f"__{self._rank}_{number}_")
                    plan = SavePlan([self._item(key, rows) for key, rows in tensors.items()], prefix)
                    places += writer.write_data(plan, planner).wait()
                    items += plan.items
                    checksum += sum(map(fingerprint, tensors.values()))
            finally:
                self.abandon()
        return Written(items, places, checksum)

    def _copy(self, key: str) -> None:
        with self._lock:
            if key in self._live:
                self._copies[key] = self._live.pop(key).to("cpu", copy=True)

    def _item(self, key: str, rows: Tensor) -> Any:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        whole = offsets = torch.Size()
        if rows.dim():
            whole = self._shapes[key.partition("/")[2]]
            offsets = torch.Size([rows_of(whole[0], self._rank, self._ranks).start] + [0] * (len(whole) - 1))
        data = TensorWriteData(ChunkStorageMetadata(offsets, rows.shape), TensorProperties(rows.dtype), whole)
        return WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data)


def write_index(folder: str, of_ranks: list[Written]) -> int:
    """Complete a checkpoint, and return a checksum of all of it. `load` returns the same one on any number of ranks."""
    from torch.distributed.checkpoint import FileSystemWriter, SavePlan
    from torch.distributed.checkpoint.default_planner import create_default_global_save_plan

    _, index = create_default_global_save_plan([SavePlan(each.items) for each in of_ranks])
    with _as_disk_error():
        writer = FileSystemWriter(folder)
        writer.set_up_storage_writer(True)
        writer.finish(index, [each.places for each in of_ranks])
    return sum(each.checksum for each in of_ranks) % 2**64


def load(shard: Shard, weights: dict[str, Any], folder: str) -> int:
    """Load the state and return its checksum. Raises ValueError for damaged files, or OSError if a retry may work."""
    _load(_as_distributed(shard, weights), folder)
    return _checksum(shard)


def stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight in a checkpoint, or nothing if its index can't be read."""
    from torch.distributed.checkpoint import FileSystemReader

    try:
        tensors: dict[str, Any] = FileSystemReader(folder).read_metadata().state_dict_metadata
    except Exception:  # the index is a pickle, so damage can raise anything; `load` reports it
        return {}
    return {key.removeprefix("weight/"): tuple(each.size) for key, each in tensors.items() if key.startswith("weight/")}


def read_weights(folder: Path, checksum: int) -> dict[str, Tensor]:
    """Read a checkpoint's weights whole, in one process. Raises ValueError if its files are damaged.

    The checksum covers Adam's state too, which is read one kind at a time and dropped.
    """
    shapes = stored_shapes(folder)
    if not shapes:
        raise ValueError("its index can't be read")
    total = 0
    for kind in ("step", "exp_avg", "exp_avg_sq", "weight"):
        state = {f"{kind}/{name}": torch.empty(() if kind == "step" else shape) for name, shape in shapes.items()}
        with warnings.catch_warnings(action="ignore"):  # torch remarks that there is no process group
            _load(state, str(folder))
        total += sum(map(fingerprint, state.values()))
    if total % 2**64 != checksum:
        raise ValueError("its tensors aren't those that were written")
    return {key.removeprefix("weight/"): weight for key, weight in state.items()}


@contextmanager
def _as_disk_error() -> Iterator[None]:
    """On a full disk, `torch.save` raises a RuntimeError."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise _os_error(cause) from None


def _os_error(cause: BaseException) -> OSError:
    return OSError(getattr(cause, "strerror", None) or repr(cause))


def _load(state: dict[str, Tensor], folder: str) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        dcp.load(state, checkpoint_id=folder)
    except dcp.api.CheckpointException as error:  # raised on every rank, and not a subclass of `Exception`
        cause = next(iter(error.failures.values()))[0]
        transient = isinstance(cause, OSError | MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(cause)
        if isinstance(cause, FileNotFoundError) or not transient:
            raise ValueError(repr(cause)) from None
        raise _os_error(cause) from None


def _as_distributed(shard: Shard, weights: dict[str, Any]) -> dict[str, Tensor]:
    state = {}
    for key, rows in shard.items():
        kind, _, name = key.partition("/")
        whole = weights[name]
        if kind != "step" and isinstance(whole, DTensor):
            rows = DTensor.from_local(
                rows, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
            )
        state[key] = rows
    return state


def _checksum(shard: Shard) -> int:
    first = dist.get_rank() == 0
    own = sum(fingerprint(rows) for key, rows in shard.items() if first or not key.startswith("step/"))
    sums = [own] * dist.get_world_size()
    dist.all_gather_object(sums, own)
    return sum(sums) % 2**64
