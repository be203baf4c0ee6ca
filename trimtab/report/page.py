"""Renders the page. Users' text is escaped, and a content security policy blocks all other scripts and requests."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from trimtab import __version__
from trimtab.monitoring.formatting import counted, duration
from trimtab.report import words
from trimtab.report.findings import Finding
from trimtab.report.held_out_comparison import differing_settings
from trimtab.report.overlay_charts import colours_of, overlay_sections
from trimtab.report.panel import Budget, Panel


def render(panels: Sequence[Panel], verdicts: Sequence[Finding]) -> str:
    runs = [panel.run for panel in panels]
    scripts = [get_plotlyjs(), _asset("page.js"), _asset("responses.js")]
    return (
        _environment()
        .get_template("page.html")
        .render(
            panels=panels,
            verdicts=verdicts,
            settings=differing_settings(runs) if len(runs) > 1 else {},
            overlays=overlay_sections(runs, Budget.among(len(runs)).points) if len(runs) > 1 else {},
            colours=colours_of(runs),
            style=_asset("page.css"),
            scripts=scripts,
            policy=_content_policy(scripts),
            version=__version__,
            written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        )
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("trimtab.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    filters = (duration, counted, words.differences, words.figure, words.percent, words.shortened)
    environment.filters.update({function.__name__: function for function in filters})
    return environment


def _asset(name: str) -> str:
    return (files("trimtab.report") / "assets" / name).read_text(encoding="utf-8")


def _content_policy(scripts: Sequence[str]) -> str:
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{each}'" for each in hashes)
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data: blob:; "
        "base-uri 'none'; form-action 'none'"
    )
