"""Packs weights into buckets for transit. A rank's part of a bucket is its rows of each weight, in one flat tensor."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

BUCKET_ELEMENTS = 2**26

NamedWeights = Iterable[tuple[str, Tensor]]
Layout = list[tuple[str, torch.Size]]
"""The names and whole shapes of one bucket's weights."""
Buckets = Iterable[tuple[Layout, Sequence[Tensor]]]
"""Each bucket's layout, and every rank's part of it."""


def layouts_of(weights: NamedWeights) -> list[Layout]:
    """Divide the weights into buckets. A weight that is larger than a bucket gets one to itself."""
    layouts: list[Layout] = []
    size = 0
    for name, weight in weights:
        if not layouts or size + weight.numel() > BUCKET_ELEMENTS:
            layouts.append([])
            size = 0
        layouts[-1].append((name, weight.shape))
        size += weight.numel()
    return layouts


def size_of(layouts: list[Layout], dtype: torch.dtype) -> int:
    return dtype.itemsize * sum(shape.numel() for layout in layouts for _, shape in layout)


def part_sizes(layout: Layout, ranks: int) -> list[int]:
    """Return each weight's size in a rank's part. It is the same on all ranks, as short parts are padded with zeros."""
    return [-(-shape[0] // ranks) * shape[1:].numel() for _, shape in layout]


def pack(layout: Layout, rows: dict[str, Tensor], ranks: int, part: Tensor) -> None:
    for room, (name, _) in zip(part.split(part_sizes(layout, ranks)), layout, strict=True):
        room[: rows[name].numel()] = rows[name].reshape(-1)
        room[rows[name].numel() :] = 0


def pieces(layout: Layout, part: Tensor, ranks: int) -> Iterator[tuple[str, Tensor]]:
    """Yield one rank's padded rows of each weight."""
    for piece, (name, shape) in zip(part.split(part_sizes(layout, ranks)), layout, strict=True):
        yield name, piece.view(-1, *shape[1:])


def unpack(layout: Layout, parts: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
    for (name, shape), *of_ranks in zip(layout, *(pieces(layout, part, len(parts)) for part in parts), strict=True):
        rows = [piece for _, piece in of_ranks]
        yield name, (torch.cat(rows) if rows[1:] else rows[0])[: shape[0]]


def unpacked_on(device: str, buckets: Buckets) -> NamedWeights:
    """Yield the whole weights. A GPU gets each rank's rows straight into place, so it needs room for one at a time."""
    for layout, parts in buckets:
        yield from unpack(layout, parts) if device == "cpu" else _joined_on(device, layout, parts)
        del parts


def _joined_on(device: str, layout: Layout, parts: Sequence[Tensor]) -> NamedWeights:
    for (name, shape), *of_ranks in zip(layout, *(pieces(layout, part, len(parts)) for part in parts), strict=True):
        weight = torch.empty(shape, dtype=parts[0].dtype, device=device)
        for room, (_, rows) in zip(weight.split(len(of_ranks[0][1])), of_ranks, strict=False):
            room.copy_(rows[: len(room)])
        del room
        yield name, weight
        del weight


def fingerprint(rows: Tensor) -> int:
    """Return the wrapping sum of a tensor's bits. It is exact on any device, and fast enough for every update.

    The fingerprints of a weight's shards add up to that of the whole weight, and zero padding adds nothing.
    """
    if not rows.numel():
        return 0
    flat = rows.detach().reshape(-1)
    size = rows.element_size()
    if rows.shape[1:].numel() * size % 8:
        return int(flat.view(torch.int16).sum()) % 2**64
    aligned = flat.clone() if flat.storage_offset() * size % 8 else flat
    return int(aligned.view(torch.int64).sum()) % 2**64
