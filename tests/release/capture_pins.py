"""Wrote `0f06efd/pins/`, with the code of that commit. It is kept as a record of how, and is not run again."""

import json
import tempfile
from pathlib import Path

from tests.release import surface
from tests.release.frozen import COMMANDS, FROZEN, Copy, record_keys
from tests.trimtab.commands import ROOT

DEPENDS_ON_DECISIONS = ("inputs.lend_s", "inputs.move_s", "counter trimtab_guarded_decisions_total")
"""A short live run may have no lending, role move or guarded proposal. The simulated run's pins hold these."""


def write(name, pin):
    with (FROZEN / "pins" / f"{name}.json").open("x") as file:
        file.write(json.dumps(pin, indent=2, default=sorted) + "\n")


def certain(lines):
    return {line for line in lines if not line.startswith(DEPENDS_ON_DECISIONS)}


def main(copy):
    (FROZEN / "pins").mkdir()
    root = surface.command_line()
    names = sorted(line.removeprefix("command ") for line in root if line.startswith("command "))
    write("commands", {"trimtab": root} | {f"trimtab {name}": surface.command_line(name) for name in names})
    public = surface.public_names().items()
    write("python", {name: {"parameters": surface.parameters(it), "fields": surface.fields(it)} for name, it in public})
    examples = [job.parent.name for job in ROOT.glob("examples/*/job.toml")]
    shipped = {kind: {file.stem for file in (ROOT / kind).iterdir()} for kind in ("policies", "profiles")}
    write("shipped", shipped | {"examples": set(examples)})

    outputs = {name: surface.key_paths(copy.answer(line)) for name, line in COMMANDS.items()}
    simulated = record_keys(copy.path / "every-key-run")
    _, simulated_series = copy.interrupted_simulation()
    summary, live_series = copy.resume_full_run()
    live = {name: certain(keys) for name, keys in record_keys(FROZEN / "full-run").items()}
    failed = copy.failed_run().json
    write("outputs", outputs | {"run": surface.key_paths(summary), "run that fails": surface.key_paths(failed)})
    write("records", {"live": dict(sorted(live.items())), "simulated": dict(sorted(simulated.items()))})
    write("metrics", {"live": certain(live_series), "simulated": simulated_series})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Copy(Path(folder)))
