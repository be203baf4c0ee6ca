"""Other libraries' private names stay in the few files that say which versions they were checked against."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("controller", "sampler", "trainer", "trimtab")
MAY_USE_PRIVATE_NAMES = {
    "trimtab/integrations/verl/internals.py",
    "sampler/internals.py",
    "trainer/internals.py",
    "trimtab/cluster/ray_internals.py",
    "trimtab/episodes/environments/stand_ins.py",
    "trimtab/integrations/trl_internals.py",
}
DOCUMENTED = {"_asdict", "_exit", "_field_defaults", "_fields", "_make", "_replace"}
"""Python documents these names of named tuples and of `os`, in spite of their underscore."""
TAKE_A_NAME = {"getattr", "setattr", "hasattr", "delattr", "attrgetter", "import_module", "wrap"}


def names_used(node):
    """The names that one node looks up, as attributes, imports, keywords or strings."""
    match node:
        case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.alias(name=name):
            return [name]
        case ast.ImportFrom(module=str(module), names=aliases):
            return [f"{module}.{alias.name}" for alias in aliases]
        case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function)) if function in TAKE_A_NAME:
            return [each.value for each in node.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        case ast.Subscript(value=ast.Call(func=ast.Name(id="vars")), slice=ast.Constant(value=str(name))):
            return [name]
    return []


def is_own(node):
    """Whether the node is an attribute of the object that the method belongs to."""
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def foreign_private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    defined |= {node.attr for node in nodes if is_own(node)}
    used = {name for node in nodes if not isinstance(node, ast.Name | ast.expr_context) for name in names_used(node)}
    private = {part for name in used for part in name.split(".") if re.match(r"_[A-Za-z]", part)}
    mocks = {"unittest" for name in used if name.partition(".")[0] == "unittest"}
    return (private - defined - DOCUMENTED) | mocks


def test_private_names_and_mocks_are_used_nowhere_else():
    files = {str(path.relative_to(ROOT)): path for package in PACKAGES for path in (ROOT / package).rglob("*.py")}
    found = {name: foreign_private_names(path.read_text()) for name, path in files.items()}
    assert {name for name, names in found.items() if names} == MAY_USE_PRIVATE_NAMES
    assert not any("unittest" in names for names in found.values())


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("model.config._attn", "_attn"),
        ("from ray._private import worker", "_private"),
        ("import ray._private.node", "_private"),
        ("from torch import _C", "_C"),
        ("ray.init(_temp_dir=folder)", "_temp_dir"),
        ("getattr(trainer, '_lora_sync', False)", "_lora_sync"),
        ("vars(node)['_kill'] = None", "_kill"),
        ("from unittest import mock", "unittest"),
    ],
)
def test_each_way_of_using_one_is_found(source, name):
    assert foreign_private_names(source) == {name}
