"""Where simulations run: in processes on this machine, or as tasks on a Ray cluster."""

import contextlib
from collections.abc import Iterator

from trimtab.simulation.processes import Submit, local_pool


@contextlib.contextmanager
def open_pool(jobs: int, address: str | None) -> Iterator[Submit]:
    if address:
        from trimtab.cluster.ray_cluster import joined_cluster

        with joined_cluster(address):
            import ray

            call = ray.remote(lambda work, *arguments: work(*arguments))
            yield lambda *work: call.remote(*work).future()
    else:
        with local_pool(jobs) as submit:
            yield submit
