"""Reads calls that are written as Python, such as `[move(to='north', steps=2), look()]`. Nothing is run."""

import ast
import re
import warnings
from typing import Any

JSON_CONSTANTS = {"true": True, "false": False, "null": None}
RAW_STRING = re.compile(r"""(?<=\w=)(['"])(.*?)\1(?=,\s*\w+=|\),\s*[\w.]+\(|\)\]\Z)""", re.DOTALL)


def python_calls(text: str, has_escapes: bool) -> list[dict[str, Any]]:
    """Unless the model's strings have escapes, each runs to the quote that ends its argument. Raises `ValueError`."""
    if not has_escapes:
        text = RAW_STRING.sub(lambda string: repr(string[2]), text)
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape that Python doesn't know, and so keeps
            found = _JsonConstants().visit(ast.parse(text, mode="eval")).body
    except (SyntaxError, MemoryError) as error:
        raise ValueError(str(error)) from None
    return list(map(_call, found.elts if isinstance(found, ast.List) else [found]))


def _call(node: ast.expr) -> dict[str, Any]:
    if not isinstance(node, ast.Call) or node.args or not all(each.arg for each in node.keywords):
        raise ValueError("a call should have the form name(argument=value)")
    try:
        arguments = {each.arg: ast.literal_eval(each.value) for each in node.keywords}
    except ValueError:
        raise ValueError("an argument should be a literal, such as a number or a quoted string") from None
    return {"name": ast.unparse(node.func), "arguments": arguments}


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_CONSTANTS[node.id]) if node.id in JSON_CONSTANTS else node
