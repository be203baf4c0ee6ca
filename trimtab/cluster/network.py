"""Judges whether the network between a trainer's nodes can keep up with its GPUs."""

from trimtab.config.job import Job

USUAL_FLOPS = 450e12
"""About what an H100 sustains in a pass."""
TOLERATED = 2.0


def slow_network_warning(job: Job, gathered_bytes_per_s: float) -> str | None:
    """For each parameter, a pass moves 8 bytes, and takes 8 operations a token. So the model's size cancels out."""
    team = job.train.context_parallel
    tokens = max(job.train.micro_batch_tokens, (job.data.max_prompt_tokens + job.rollout.max_tokens) / team)
    needed = USUAL_FLOPS / tokens
    if job.cluster.device != "cuda" or TOLERATED * gathered_bytes_per_s >= needed:
        return None
    return (
        f"warning: the trainer's nodes gather weights at {gathered_bytes_per_s / 1e9:.2g} GB/s, so a pass may spend "
        f"{needed / gathered_bytes_per_s:.0f} times as long on the network as on computing. Give the nodes RDMA, and "
        "set NCCL_DEBUG=INFO to see in logs/ whether NCCL uses it"
    )
