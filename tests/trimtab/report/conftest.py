import pytest

from trimtab.config.shipped import shipped_folder
from trimtab.simulation.commands import simulate


@pytest.fixture(scope="package")
def simulated(tmp_path_factory):
    """Run folders of one scenario, by policy."""
    root, scenario = tmp_path_factory.mktemp("simulated"), shipped_folder("examples") / "scenarios" / "steady-8.toml"
    for policy in ("default", "static"):
        simulate(scenario, ["target_progress=40"], policy, 0, root / policy)
    return {policy: root / policy for policy in ("default", "static")}
