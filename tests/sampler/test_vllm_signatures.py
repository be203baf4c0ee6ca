"""Our calls against the source in vLLM's official wheel, which is too large to install and needs a GPU to import."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from sampler import vllm_engine, vllm_workers
from sampler.engine import EngineConfig

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
OURS = [
    node for module in (vllm_engine, vllm_workers) for node in ast.walk(ast.parse(Path(module.__file__).read_text()))
]
CALLS = [node for node in OURS if isinstance(node, ast.Call)]


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    """Gives the fields and methods of a class in the version that `constraints-gpu.txt` names."""
    folder = tmp_path_factory.mktemp("vllm")
    pinned = re.search(r"^vllm==.*", (ROOT / "constraints-gpu.txt").read_text(), re.MULTILINE)[0]
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}", pinned]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)

    def of(module, name):
        tree = ast.parse(wheel.read(f"{module.replace('.', '/')}.py"))
        (body,) = (node.body for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name)
        fields = {node.target.id: node for node in body if isinstance(node, ast.AnnAssign)}
        return fields | {node.name: node for node in body if isinstance(node, ast.FunctionDef)}

    with ZipFile(next(folder.glob("*.whl"))) as wheel:
        yield of


def calls_on(owner):
    found = [call for call in CALLS if re.fullmatch(rf"{owner}\.\w+", ast.unparse(call.func))]
    assert found
    return found


def accepts(method, positional, keywords):
    names = [argument.arg for argument in method.args.args[1:]]
    required, named = names[: len(names) - len(method.args.defaults)], set(keywords)
    may_be_named = {*names[positional:], *(argument.arg for argument in method.args.kwonlyargs)}
    return positional <= len(names) and set(required[positional:]) <= named <= may_be_named


def test_every_call_on_the_engine_fits_its_signature(members):
    engine = members("vllm.v1.engine.llm_engine", "LLMEngine")
    for call in calls_on(r"(self\._llm|llm|LLMEngine)"):
        assert accepts(engine[call.func.attr], len(call.args), [each.arg for each in call.keywords]), ast.unparse(call)


def test_the_cuda_worker_has_the_methods_that_we_call_by_name(members):
    worker = members("vllm.v1.worker.worker_base", "WorkerBase") | members("vllm.v1.worker.gpu_worker", "Worker")
    first_arguments = [call.args[0] for call in calls_on(r"self\._llm") if call.func.attr == "collective_rpc"]
    names = {argument.value for argument in first_arguments if isinstance(argument, ast.Constant)}
    assert "reload_weights" in names and names <= worker.keys()
    assert accepts(worker["reload_weights"], 0, ["weights_iterator"])


def test_every_setting_that_we_give_or_read_exists(members):
    config = EngineConfig("model", "cuda", "bfloat16", 1.0, frozenset(), 64, 8, devices=2)
    given = {*vllm_engine._engine_arguments(config), "language_model_only"}
    assert given <= members("vllm.engine.arg_utils", "EngineArgs").keys()
    (sampling,) = (call for call in CALLS if ast.unparse(call.func) == "SamplingParams")
    assert {each.arg for each in sampling.keywords} <= members("vllm.sampling_params", "SamplingParams").keys()
    for owner, where in {
        "cache": ("vllm.config.cache", "CacheConfig"),
        "self._llm.vllm_config.scheduler_config": ("vllm.config.scheduler", "SchedulerConfig"),
        "output": ("vllm.v1.engine.__init__", "EngineCoreOutput"),
        "output.new_logprobs": ("vllm.v1.outputs", "LogprobsLists"),
        "stats": ("vllm.v1.metrics.stats", "PrefillStats"),
    }.items():
        read = {node.attr for node in OURS if isinstance(node, ast.Attribute) and ast.unparse(node.value) == owner}
        assert read and read <= members(*where).keys()
