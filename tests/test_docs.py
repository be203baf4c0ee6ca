"""The docs' tables of keys come from the schemas. To rewrite them: `python -m tests.test_docs`."""

import re
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from controller.policy import KnobPolicy, Policy
from trimtab.config.job import Job
from trimtab.config.profile import Profile
from trimtab.simulation.job_learning import JobLearning
from trimtab.simulation.scenario import Scenario

ROOT = Path(__file__).parent.parent
PACKAGES = ("controller", "sampler", "trainer", "trimtab")
SCHEMAS = {"job": Job, "policy": Policy, "scenario": Scenario, "profile": Profile, "learner": JobLearning}
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("tests/*.md")]


def rows(schema, prefix=""):
    for name, field in schema.model_fields.items():
        kinds = [
            k
            for outer in (field.annotation, *get_args(field.annotation))
            for k in (outer, *get_args(outer))
            if isinstance(k, type) and issubclass(k, BaseModel)
        ]
        if kinds == [KnobPolicy]:  # every knob's section has the same keys
            if name == "trainers":
                yield from rows(KnobPolicy, "KNOB.")
        elif kinds and (schema, name) not in ((Scenario, "profile"), (Scenario, "start")):
            yield from rows(kinds[0], f"{prefix}{name}.")
        elif field.description:
            default = "required" if field.is_required() else "" if field.default in (None, {}) else f"`{field.default}`"
            yield f"| `{prefix}{name}` | {default.lower()} | {field.description} |\n"


def up_to_date(text):
    def table(match):
        body = "".join(["| Key | Default | Meaning |\n| --- | --- | --- |\n", *rows(SCHEMAS[match[1]])])
        return f"<!-- {match[1]} keys -->\n{body}<!-- end -->"

    return re.sub(r"<!-- (\w+) keys -->.*?<!-- end -->", table, text, flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_matches_the_schemas_and_its_links_lead_somewhere(page):
    text = page.read_text()
    assert text == up_to_date(text)
    for name, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def test_the_files_and_methods_that_the_architecture_names_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", text)
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "trimtab" / path).exists()] == []
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    sources = [file.read_text() for file in files]
    for owner, method in re.findall(r"`([A-Z]\w+)\.(\w+)`", text):
        assert any(f"class {owner}" in source and f"def {method}(" in source for source in sources), (owner, method)


def test_the_tests_that_the_docs_name_exist():
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    names = {name for page in PAGES for name in re.findall(r"`(test_\w+)`", page.read_text())}
    assert names
    assert [name for name in names if f"def {name}" not in tests] == []


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(up_to_date(each.read_text()))
