"""Finds the `response_template` that says how a model writes its calls, and corrects where it misreads them.

A template is usually written from what the chat template renders, but models also use other forms of their family.
"""

import copy
from typing import Any

from trimtab.data.reply_text import delimiter_of
from trimtab.errors import InputError

ResponseTemplate = dict[str, Any]

AS_FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
HARMONY_CALLS = {  # gpt-oss names the tool before or after the channel, and may name a format
    "open_pattern": r"to=(?:functions\.)?(?P<name>[^\s<]++)(?:[\w\s]|<\|channel\|>|<\|constrain\|>)*<\|message\|>",
    "close_pattern": r"<\|(?:call|end|return)\|>\s*",
    "repeats": True,
    "content": "json",
    "transform": AS_FUNCTION,
}
LLAMA_START = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*'
LLAMA_CALLS = {
    "open_pattern": rf'(?:<\|python_tag\|>\s*)?{LLAMA_START}"(?P<name>[^"]+)",\s*"(?:parameters|arguments)":\s*',
    "close_pattern": rf"\}}\s*(?:<\|eo[tm]_id\|>\s*|[;\n]\s*(?={LLAMA_START})|\Z)",
    "repeats": True,
    "content": "json",
    "transform": AS_FUNCTION,
}
PYTHON_CALLS = {  # LFM2 writes a list of Python calls, which `python_calls` reads
    "open": "<|tool_call_start|>",
    "close_pattern": r"<\|tool_call_end\|>\s*",
    "repeats": True,
    "content": "text",
}
ADD_ONE = "add one to the model's tokenizer_config.json, as docs/agents.md shows"


def response_template_of(tokenizer: Any) -> ResponseTemplate:
    """The tokenizer's own, or else the one that TRL has for its chat template. It must be able to find calls."""
    if not getattr(tokenizer, "response_template", None):
        lacks = "the model's tokenizer has no response_template, which says how to find a tool call in a reply"
        try:
            from trl.chat_template_utils import add_response_schema

            add_response_schema(tokenizer)
        except ImportError:
            raise InputError(f"{lacks}. TRL has one for many models: install Trimtab with its `trl` extra") from None
        except ValueError:
            raise InputError(f"{lacks}, and TRL has none for its chat template; {ADD_ONE}") from None
    if "tool_calls" not in tokenizer.response_template.get("fields", ()):
        raise InputError(f"the response_template of the model's tokenizer has no tool_calls field; {ADD_ONE}")
    return dict(tokenizer.response_template)


def corrected(template: ResponseTemplate) -> ResponseTemplate:
    template = copy.deepcopy(template)
    fields = template.get("fields", {})
    calls = fields.get("tool_calls", {})
    opening = (delimiter_of(calls, "open") or "").replace("\\", "")
    if "to=functions." in opening:
        fields["tool_calls"] = HARMONY_CALLS
    elif '"parameters"' in opening and "<|eot_id|>" in (delimiter_of(calls, "close") or "").replace("\\", ""):
        fields["tool_calls"] = LLAMA_CALLS
    elif "<|tool_call_start|>" in opening and calls.get("content") != "json":
        fields["tool_calls"] = PYTHON_CALLS
    elif calls.get("content") == "xml-inline":
        _keep_whitespace(calls["content_args"])
    return template


def _keep_whitespace(arguments: dict[str, Any]) -> None:
    """A value is what the model wrote, such as indented code. Only one newline on each side can be layout."""
    arguments["tag_pattern"] = arguments["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
    if parser := arguments.get("value_parser"):
        parser["args"] = parser.get("args", {}) | {"strip": False}
