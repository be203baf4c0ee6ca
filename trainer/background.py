"""Runs copies and transfers beside the thread that computes, so that they cost it no time."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


class Background:
    """One thread, which does its work in the order given. On CUDA it has its own stream, on the caller's device."""

    def __init__(self, device: str) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._stream = torch.cuda.Stream() if device == "cuda" else None

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """The work sees all that the caller has computed so far. Its kernels have ended when its future is done."""
        stream = self._stream
        if stream is None:
            return self._thread.submit(work)
        computed = torch.cuda.current_stream().record_event()

        def on_stream() -> T:
            torch.cuda.set_device(stream.device)
            with torch.cuda.stream(stream):
                stream.wait_event(computed)
                try:
                    return work()
                finally:
                    stream.synchronize()

        return self._thread.submit(on_stream)
