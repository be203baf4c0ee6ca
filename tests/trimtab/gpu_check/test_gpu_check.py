import json
import subprocess
import sys

from trimtab.gpu_check.whole_run import whole_run
from trimtab.gpu_check.workload import SMALL

WITHOUT_THE_REST = """
import runpy, sys
for name in ("ray", "vllm", "pydantic", "typer", "cattrs", "optuna", "datasets", "tomlkit", "psutil", "accelerate"):
    sys.modules[name] = None
runpy.run_module("trimtab.gpu_check", run_name="__main__")
"""


def test_the_gpu_check_passes_small_and_needs_only_torch_and_transformers():
    ran = subprocess.run([sys.executable, "-c", WITHOUT_THE_REST, "--small", "--json"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    lines = json.loads(ran.stdout)["checks"]
    assert sum(line["passed"] is True for line in lines) >= 6
    assert all(line["value"] > 0 for line in lines[:-1] if line["passed"] is None)
    assert lines[-1]["detail"] == "left out, as ray isn't installed"


def test_with_ray_it_also_makes_a_whole_run_and_resumes_it(tmp_path):
    lines = list(whole_run(SMALL.run_shape, "cpu", tmp_path))
    assert [line.passed for line in lines] == [True] * 3, lines
