"""Describes what a user can rely on, from the outside, as sets of lines that a pin can be compared with."""

import dataclasses
import inspect
import re
from importlib import import_module
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from tests.trimtab import commands

PUBLIC_MODULES = ("trimtab", "trimtab.control", "trimtab.integrations.torch", "trimtab.integrations.trl")
METHODS = {
    "trimtab.control.Controller": ("knobs", "learning_rate_scale", "step", "state_dict", "load_state_dict", "close"),
    "trimtab.integrations.torch.GradientNoise": ("over",),
}
KEYED_BY_DATA = {"ess_by_lag", "kl_by_lag", "changes", "importances"}
"""The keys inside these objects are lags, or the policy keys that a search happened to move."""
OPEN_LABELS = {"run", "version", "le", "reason", "outcome", "guard"}
"""The values of these labels depend on the run, or on what the controller decided."""


def key_paths(value, prefix=""):
    """Every key of a JSON or TOML value, such as `decode[].steps`. A list has the keys of all its items."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]" if prefix else "")}
    if not isinstance(value, dict) or prefix in KEYED_BY_DATA:
        return set()
    paths = {f"{prefix}.{key}" if prefix else key: item for key, item in value.items()}
    return set(paths).union(*(key_paths(item, path) for path, item in paths.items()))


def command_line(*command):
    """What `--help` lists: the subcommands, the arguments by position, and the flags with whether they take a value."""
    shown = commands.trimtab(*command, "--help")
    assert shown.status == 0, shown.stderr
    sections = dict(re.findall(r"^(\w+):\n((?:  .*\n)+)", shown.stdout, re.MULTILINE))
    entries = {name: re.findall(r"^  (\S.*?)(?:  |$)", text, re.MULTILINE) for name, text in sections.items()}
    lines = {f"command {name}" for name in entries.get("Commands", [])}
    for number, argument in enumerate(entries.get("Arguments", []), 1):
        lines |= {f"argument {number}", *([f"argument {number} repeats"] if "..." in argument else [])}
    for option in entries["Options"]:
        value = re.sub(r"(?<!\S)(--?[\w-]+,?|/)", "", option).strip()
        choices = value.strip("<>[]").split("|") if "|" in value else ["VALUE" if value else ""]
        lines |= {f"{flag} {each}".strip() for flag in re.findall(r"(?<!\S)--[\w-]+", option) for each in choices}
    return lines | {f"variable {name}" for name in re.findall(r"env\s+var:\s+(\w+)", shown.stdout)}


def scrape(port):
    """One line for each series, such as `gauge trimtab_slots{role=trainer}`."""
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {f"{family.type} {each.name}{_labels(each.labels)}" for family in families for each in family.samples}


def _labels(labels):
    shown = [name if name in OPEN_LABELS else f"{name}={value}" for name, value in sorted(labels.items())]
    return f"{{{','.join(shown)}}}" if shown else ""


def public_names():
    """What the public modules export, and the methods that the docs tell a loop to call."""
    modules = map(import_module, PUBLIC_MODULES)
    names = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return names | {f"{name}.{each}": getattr(names[name], each) for name, own in METHODS.items() for each in own}


def parameters(thing):
    """In order, as `name` if required or `name=` if not. A `*` in front marks one that is given only by keyword."""
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return []
    return [
        f"{'*' * (each.kind is each.KEYWORD_ONLY)}{each.name}{'=' * (each.default is not each.empty)}"
        for each in inspect.signature(thing).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def fields(thing):
    """Of a dataclass, a named tuple or a pydantic model."""
    if dataclasses.is_dataclass(thing):
        return [field.name for field in dataclasses.fields(thing)]
    return list(getattr(thing, "_fields", None) or getattr(thing, "model_fields", ()))
