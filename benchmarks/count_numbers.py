"""Counts the numbers that the controller rests on: `python -m benchmarks.count_numbers [CHECKOUT ...]`.

Any checkout is counted in the same way, from the source in its `controller/`:

- a *key* is a setting of a policy with a number for its default;
- a *constant* is a name in capitals that is given numbers. A tuple or a table is one name, and several *values*;
- a *literal* is any other number in the code, so that nothing can be hidden by inlining it.

Not counted are a key's allowed range and search range; 0, 1 and 2; exponents and indices; the half of a half-life; the
seconds in an hour; and numbers below 1e-5 or above 1e5, which only keep arithmetic finite. Two files steer nothing, and
are left out: the old defaults in `retired.py`, and a release's `memory.py`.
"""

import ast
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.tables import print_table

ROOT = Path(__file__).parent.parent
KINDS = ("keys", "constants", "values", "literals")


def is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def numbers_in(node: ast.AST) -> Iterator[float]:
    if isinstance(node, ast.Constant) and is_number(node):
        yield float(str(node.value))
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and is_number(node.left):
        base = next(numbers_in(node.left))
        if is_number(node.right):
            yield base ** next(numbers_in(node.right))
        else:  # a half-life
            yield from numbers_in(node.right)
    else:
        for child in ast.iter_child_nodes(node):
            is_exponent = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and child is node.right
            is_index = isinstance(node, ast.Subscript) and child is node.slice
            if not ((is_exponent and is_number(child)) or is_index):
                yield from numbers_in(child)


def counted(node: ast.AST) -> Counter[str]:
    """The counts in one statement, or in a module or class and all that it holds."""
    if isinstance(node, ast.Module | ast.ClassDef):
        return sum(map(counted, node.body), Counter())
    if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "Field":
        return Counter(keys=any(map(is_number, node.value.args)))
    numbers = list(numbers_in(node))
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper():
        values = sum(1e-5 < number < 1e5 for number in numbers)
        names = len(ast.unparse(node.targets[0]).split(","))
        return Counter(constants=min(names, values), values=values)
    return Counter(literals=sum(1e-5 < number < 1e5 and number not in (1, 2, 3600) for number in numbers))


def main(checkouts: Annotated[list[Path] | None, Argument()] = None) -> None:
    for checkout in checkouts or [ROOT]:
        folder = checkout / "controller"
        files = [file for file in sorted(folder.rglob("*.py")) if file.name not in ("retired.py", "memory.py")]
        counts = {str(file.relative_to(folder)): counted(ast.parse(file.read_text())) for file in files}
        counts["**all**"] = sum(counts.values(), Counter())
        rows = [
            [name, *(count[kind] for kind in KINDS), count["keys"] + count["constants"] + count["literals"]]
            for name, count in counts.items()
            if count
        ]
        print_table([str(checkout), *KINDS, "keys, constants and literals"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
