"""The GPUs that can be named."""

from typing import Literal, NamedTuple

GpuName = Literal["A100", "A100-40GB", "H100", "H800", "H20", "H200", "B200", "GB200", "L40S"]


class Gpu(NamedTuple):
    memory_bytes: float
    bytes_per_s: float
    bfloat16_flops: float
    most_linked: int = 8
    """The most GPUs of one node that NVLink joins, and so the widest tensor-parallel engine that is worth planning."""


GPUS = {  # NVIDIA's published figures, without sparsity
    "A100": Gpu(80 * 2**30, 2.04e12, 312e12),
    "A100-40GB": Gpu(40 * 2**30, 1.555e12, 312e12),
    "H100": Gpu(80 * 2**30, 3.35e12, 989e12),
    "H800": Gpu(80 * 2**30, 3.35e12, 989e12),  # an H100 with slower links
    "H20": Gpu(96e9, 4.0e12, 148e12),
    "H200": Gpu(141e9, 4.8e12, 989e12),
    "B200": Gpu(180e9, 8e12, 2250e12),
    "GB200": Gpu(186e9, 8e12, 2500e12, most_linked=4),  # one of the superchip's two GPUs
    "L40S": Gpu(48e9, 0.864e12, 362e12, most_linked=1),
}
