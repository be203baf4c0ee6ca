"""Keeps the right engines up, fed with groups, and on the newest weights."""

from collections.abc import Iterable

from trimtab.scheduling.executor import Executor
from trimtab.scheduling.ledger import Ticket
from trimtab.scheduling.roles import Roles
from trimtab.scheduling.scheduler import Scheduler
from trimtab.scheduling.slot_clock import SlotClock


class Samplers:
    def __init__(self, roles: Roles, scheduler: Scheduler, executor: Executor, clock: SlotClock) -> None:
        self._roles = roles
        self._scheduler = scheduler
        self._executor = executor
        self._clock = clock
        self._loading: dict[int, int] = {}  # the version that each sampler is loading; slow loads must not pile up

    def reconcile(self, slots: Iterable[int], now: float) -> None:
        """Wake or release these slots' engines, as their roles ask."""
        for slot in slots:
            state = self._roles.engines.get(slot)
            wanted = self._roles.should_sample(slot)
            if wanted and state is None:
                self._roles.engines[slot] = "waking"
                self._clock.enter(slot, "switching", now)
                self._loading[slot] = self._scheduler.version
                self._executor.load_weights(slot, self._scheduler.version)
            elif not wanted and state in ("waking", "awake"):
                self._roles.engines[slot] = "releasing"
                self._scheduler.remove_sampler(slot)
                self._clock.enter(slot, "switching", now)
                self._executor.release(slot)
            if slot >= self._roles.slots:
                self._clock.remove(slot, now)

    def dispatch(self, now: float) -> None:
        all_are_idle = self._roles.colocated or not self._scheduler.ledger.outstanding
        if self._loading and all_are_idle and "waking" in self._roles.engines.values():
            return  # or the first engine up would take a full load, and leave the last ones nothing
        for slot, ticket in self._scheduler.dispatch(now):
            self._generate(slot, ticket, now)
        for ticket in self._scheduler.admit_episodes(now):
            self._executor.open(ticket)

    def deal(self, now: float) -> None:
        if self.all_loaded:
            for slot, ticket in self._scheduler.deal(now):
                self._generate(slot, ticket, now)

    @property
    def all_loaded(self) -> bool:
        """Whether every engine that is up or waking has the newest weights."""
        return not self._loading

    def turns_ready(self, group_id: int, count: int, now: float) -> bool:
        """Return whether the turns went straight back to their sampler. If not, they wait for `dispatch`."""
        if routed := self._scheduler.turns_ready(group_id, count):
            self._generate(*routed, now)
        return bool(routed)

    def seats_freed(self, slot: int, count: int, now: float) -> None:
        if self._scheduler.rollouts_finished(slot, count):
            self._clock.enter(slot, "blocked", now)

    def loaded(self, slot: int, seconds: float, now: float) -> None:
        version = self._loading.pop(slot)
        state = self._roles.engines[slot]
        if state == "waking":
            self._roles.engines[slot] = "awake"
            self._scheduler.add_sampler(slot, version)
            self._clock.enter(slot, "blocked", now)
        elif state == "awake":
            self._clock.rebook(slot, "syncing", seconds, now)
        if self._begin_refresh(slot):  # a step ended while it was loading
            self._executor.load_weights(slot, self._scheduler.version)

    def released(self, slot: int, now: float) -> None:
        del self._roles.engines[slot]
        self.reconcile([slot], now)

    def lost(self, slot: int, now: float) -> None:
        """Mark a dead slot as releasing until it is replaced, so that it gets no work and joins no role move."""
        self._loading.pop(slot, None)
        self._roles.engines[slot] = "releasing"
        self._scheduler.remove_sampler(slot)
        self._clock.enter(slot, "switching", now)

    def refresh_all(self) -> None:
        """Give the new weights to every sampler that isn't still loading older ones, in one order."""
        if slots := [slot for slot in self._scheduler.samplers if self._begin_refresh(slot)]:
            self._executor.update_weights(slots, self._scheduler.version)

    def waiting_for(self) -> str | None:
        if self._loading:
            return f"slots {sorted(self._loading)} to load weights"
        if releasing := [slot for slot, state in self._roles.engines.items() if state == "releasing"]:
            return f"slots {sorted(releasing)} to hand their rollouts over, or to be replaced"
        busy = sorted(slot for slot, load in self._scheduler.samplers.items() if load.rollouts)
        return f"rollouts from slots {busy}" if busy else None

    def _generate(self, slot: int, ticket: Ticket, now: float) -> None:
        self._clock.enter(slot, "generating", now)
        self._executor.generate(slot, ticket)

    def _begin_refresh(self, slot: int) -> bool:
        """If the sampler is behind and not loading, note that it now loads the newest version, and return True."""
        load = self._scheduler.samplers.get(slot)
        if not load or load.version >= self._scheduler.version or slot in self._loading:
            return False
        load.version = self._loading[slot] = self._scheduler.version
        return True
