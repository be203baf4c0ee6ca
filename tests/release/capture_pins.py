"""Wrote each release's `pins/`, with the code of that commit: `python -m tests.release.capture_pins COMMIT`."""

import json
import sys
import tempfile
from pathlib import Path

from tests.release import surface
from tests.release.frozen import COMMANDS, Copy, certain, record_keys
from tests.trimtab.commands import ROOT


def live_keys(run):
    return {name: certain(keys) for name, keys in sorted(record_keys(run).items())}


def pins(copy):
    root = surface.command_line()
    names = sorted(line.removeprefix("command ") for line in root if line.startswith("command "))
    yield "commands", {"trimtab": root} | {f"trimtab {name}": surface.command_line(name) for name in names}
    public = surface.public_names().items()
    yield "python", {name: {"parameters": surface.parameters(it), "fields": surface.fields(it)} for name, it in public}
    examples = [job.parent.name for job in ROOT.glob("examples/*/job.toml")]
    shipped = {kind: {file.stem for file in (ROOT / kind).iterdir()} for kind in ("policies", "profiles")}
    yield "shipped", shipped | {"examples": set(examples)}

    outputs = {name: surface.key_paths(copy.answer(line)) for name, line in COMMANDS.items()}
    simulated = dict(sorted(record_keys(copy.path / "every-key-run").items()))
    _, simulated_series = copy.interrupted_simulation()
    summary, live_series = copy.resumed_full_run
    failed = copy.failed_run().json
    yield "outputs", outputs | {"run": surface.key_paths(summary), "run that fails": surface.key_paths(failed)}
    live, episodes = live_keys(copy.frozen / "full-run"), live_keys(copy.frozen / "lora-run")
    yield "records", {"live": live, "environment": episodes, "simulated": simulated}
    yield "metrics", {"live": certain(live_series), "simulated": simulated_series}


def main(copy):
    captured = dict(pins(copy))
    (copy.frozen / "pins").mkdir()
    for name, pin in captured.items():
        (copy.frozen / "pins" / f"{name}.json").write_text(json.dumps(pin, indent=2, default=sorted) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Copy(sys.argv[1], Path(folder)))
