"""Reads the two columns that a row gives to the chat template beside its prompt, as TRL names them."""

from typing import Any

from trimtab.data.columns import Row, is_null, parsed_cell
from trimtab.data.messages import BadPrompt, without_nulls

TEMPLATE_COLUMNS = frozenset({"tools", "chat_template_kwargs"})


def template_arguments(row: Row) -> dict[str, Any]:
    """A `tools` cell that isn't a list of schemas is an ordinary column, such as a list of things to buy."""
    arguments = _parsed(row.get("chat_template_kwargs")) or {}
    tools = _parsed(row.get("tools"))
    if not isinstance(arguments, dict):
        raise BadPrompt(f"has {arguments!r:.60} in 'chat_template_kwargs', but it should be names with their values")
    has_tools = tools and isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    return arguments | {"tools": tools} if has_tools else arguments


def _parsed(value: Any) -> Any:
    """Parquet adds nulls for the keys of other rows."""
    if isinstance(value, str):
        return without_nulls(parsed_cell(value))
    return None if is_null(value) else without_nulls(value)
