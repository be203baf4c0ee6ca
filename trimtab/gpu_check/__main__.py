"""`python -m trimtab.gpu_check` checks the trainer and the torch engine on one GPU, with a random model.

It checks that both roles agree on log-probabilities, that the gradient is that of a padded `transformers` step, offload
and wake, a weight update, a checkpoint and the memory budget. It then reports tokens a second and MFU, with and without
activation checkpointing and fused layers. The model has Qwen3-1.7B's shape. Where Ray is installed, it ends with a
short run that lends the GPU, writes a checkpoint and resumes. It exits with 1 if a check fails.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from trimtab.gpu_check.checks import run_checks
from trimtab.gpu_check.workload import QWEN3_1_7B, SMALL, Line


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m trimtab.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="use a tiny model, and the CPU if there is no GPU")
    parser.add_argument("--json", action="store_true", help="write one JSON object to standard output")
    options = parser.parse_args()
    on_cuda = torch.cuda.is_available()
    started = time.monotonic()
    if not (on_cuda or options.small):
        parser.error("torch sees no GPU; add --small to run the same checks on the CPU")
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    name = torch.cuda.get_device_name() if on_cuda else "CPU"
    out = sys.stderr if options.json else sys.stdout
    print(f"Measured on {name}, with torch {torch.__version__}:", file=out, flush=True)
    lines: list[Line] = []
    with tempfile.TemporaryDirectory() as scratch:
        for line in run_checks(SMALL if options.small else QWEN3_1_7B, "cuda" if on_cuda else "cpu", Path(scratch)):
            mark = {True: "ok", False: "FAILED", None: ""}[line.passed]
            print(f"  {mark:6}  {line.what:52}{line.detail}", file=out, flush=True)
            lines.append(line)
    failed = any(line.passed is False for line in lines)
    seconds = time.monotonic() - started
    print(f"{'Some checks failed' if failed else 'Every check passed'}, in {seconds:.0f} s.", file=out)
    if options.json:
        result = {"status": "failed" if failed else "finished", "device": name, "wall_s": seconds}
        print(json.dumps(result | {"checks": [line._asdict() for line in lines]}))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
