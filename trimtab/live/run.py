"""What lasts from one leg of a run to the next."""

from collections.abc import Callable
from dataclasses import dataclass

from controller.policy import Policy
from trimtab.checkpoints.store import Checkpoints
from trimtab.cluster.faults import Faults
from trimtab.cluster.rendezvous import Rendezvous
from trimtab.cluster.slot_pool import Slots
from trimtab.live.scoring import Scoring
from trimtab.preflight.checks import Checked
from trimtab.run_folder import RunFolder
from trimtab.steering.control_loop import Listener
from trimtab.steering.policy_file import PolicyFile


@dataclass
class Run:
    checked: Checked
    policy: Policy
    """As the user last edited it."""
    folder: RunFolder
    listeners: list[Listener]
    say: Callable[[str], None]
    policy_file: PolicyFile
    slots: Slots
    scoring: Scoring
    faults: Faults
    checkpoints: Checkpoints
    rendezvous: Rendezvous
    micro_batch_tokens: int
    wall_s: Callable[[], float]
    broadcasts: int = 0
