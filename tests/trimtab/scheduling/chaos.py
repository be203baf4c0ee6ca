"""Executor that answer in any order, and check from outside what the coordinator does with them."""

from collections import Counter, deque
from dataclasses import replace
from functools import partial

from controller.knobs import Knobs, Limits
from controller.observation import TrainerReading
from controller.policy import Batching, Policy
from trimtab.scheduling.coordinator import Coordinator
from trimtab.scheduling.ledger import Outcome
from trimtab.scheduling.scheduler import Scheduler


class Chaos:
    learning_rate_scale = 1.0
    min_lend_groups = 0
    new_slots = None

    def __init__(self, rng, slots, group_size, max_groups):
        self.rng, self.now, self.max_groups = rng, 0.0, max_groups
        self.policy = self.random_policy()
        self.limits = Limits(slots, 1, 4, 12, group_size, 100, kv_capacity_tokens=1000)
        self.scheduler = Scheduler(self.random_knobs(), group_size, max_groups)
        self.coordinator = Coordinator(self.scheduler, self.limits, self, self, refill_s=rng.choice([0, 20]))
        self.orders = {slot: deque() for slot in range(slots)}
        self.running = {slot: [] for slot in range(slots)}  # a group id for each rollout
        self.weights = {}  # awake engines only
        self.trainers = self.scheduler.knobs.trainers
        self.trainer_busy = False
        self.discarded, self.dead, self.sent, self.joined_s = set(), set(), {}, [0.0] * slots
        self.answers, self.gone_s = [], []
        self.left, self.oldest, self.highest_limit = {}, {}, {}
        self.fates = Counter()
        self.slot_s = 0.0
        self.replaced_share, self.held = rng.choice([0, 0, 0.5, 0.97]), False

    def random_knobs(self):
        pick = self.rng.randint
        knobs = Knobs(pick(1, self.limits.slots), pick(1, 6), pick(0, 4), pick(1, 12), pick(0, 1))
        return self.limits.made_workable(knobs)

    def random_policy(self):
        pool, at_update = self.rng.choice([0, 0, 2, 5]), self.rng.choice(["continue", "continue", "restart"])
        return Policy(batching=Batching(pool_batches=pool, at_update=at_update, lockstep=self.rng.random() < 0.3))

    def run(self):
        self.coordinator.start()
        while not self.coordinator.finished:
            self.check()
            moves = [partial(self.obey, slot) for slot, orders in self.orders.items() if orders]
            moves += [partial(self.finish_rollout, slot) for slot, running in self.running.items() if running]
            moves += [partial(self.answer, index) for index in range(len(self.answers))]
            assert moves, f"deadlock, waiting for {self.coordinator.waiting_for()}"
            self.now += self.rng.expovariate(1)
            self.rng.choice(moves if self.rng.random() > 0.01 else [self.lose_a_slot, self.gain_a_slot])()

    def lose_a_slot(self):
        roles = self.coordinator.roles
        first = max(roles.trainers, (roles.next_trainers or 0) * self.trainer_busy)
        if slots := [slot for slot in range(first, self.limits.slots) if slot not in self.dead]:
            slot = self.rng.choice(slots)
            left = Counter(self.running[slot]) + self.sent_to(slot)
            self.orders[slot], self.running[slot] = deque(), []
            self.weights.pop(slot, None)
            self.dead.add(slot)
            self.answers.append(partial(self.replace, slot))
            self.coordinator.lost(slot, self.handed_back(left), self.now)

    def sent_to(self, slot):
        return Counter({group: self.left[group] for group in self.sent.pop(slot, [])})

    def handed_back(self, unfinished):
        return {group: count for group, count in unfinished.items() if group not in self.discarded}

    def replace(self, slot):
        self.dead.remove(slot)
        if slot == self.limits.slots - 1 and self.rng.random() < 0.5:  # the cluster has no spare
            self.limits = replace(self.limits, slots=slot)
            self.gone_s.append(self.now)
            self.coordinator.cluster_resized(slot, self.now)
        self.coordinator.released(slot, {}, self.now)

    def gain_a_slot(self):
        if (slot := self.limits.slots) < 7:
            self.orders[slot], self.running[slot] = deque(), []
            self.limits = replace(self.limits, slots=slot + 1)
            self.joined_s.append(self.now)
            self.coordinator.cluster_resized(slot + 1, self.now)

    def check(self):
        counts = self.scheduler.ledger.counts()
        assert counts["issued"] == len(self.left)
        assert counts["issued"] == counts["trained"] + counts["dropped"] + counts["failed"] + counts["outstanding"]
        assert counts["dropped"] == len(self.discarded)
        roles = self.coordinator.roles
        assert 1 <= self.trainers == roles.trainers <= self.limits.slots
        assert not (self.trainer_busy and min(self.weights, default=99) < self.trainers), "a slot plays both roles"
        if roles.next_trainers is None:
            assert set(range(self.trainers)) | set(roles.engines) == set(range(self.limits.slots)), "a slot is lost"

    def obey(self, slot):
        self.orders[slot].popleft()()

    def answer(self, index):
        self.answers.pop(index)()

    def finish_rollout(self, slot):
        group = self.running[slot].pop(self.rng.randrange(len(self.running[slot])))
        self.left[group] -= 1
        if not self.left[group]:
            self.answers.append(partial(self.score, group))
        self.coordinator.sampled(slot, 1, self.now, self.rng.choice([None, 10, 990]))

    def score(self, group):
        if group in self.discarded:
            return
        if self.rng.random() < 0.05:
            self.fates[group] += 1
            self.coordinator.failed(group, self.now)
        else:
            replaced = self.rng.random() < self.replaced_share
            self.coordinator.scored(group, Outcome(self.oldest[group], 5, [1], replaced, replaced=replaced), self.now)

    def generate(self, slot, ticket):
        self.left.setdefault(ticket.id, self.limits.group_size)
        self.highest_limit.setdefault(ticket.id, self.scheduler.knobs.max_staleness)

        self.sent.setdefault(slot, []).append(ticket.id)
        assert slot not in self.dead

        def start():
            self.sent[slot].remove(ticket.id)
            self.oldest[ticket.id] = min(self.oldest.get(ticket.id, 10**9), self.weights[slot])
            self.running[slot] += [ticket.id] * self.left[ticket.id]

        self.orders[slot].append(start)

    def set_concurrency(self, rollouts):
        pass

    def load_weights(self, slot, version):
        def load():
            self.weights[slot] = version
            self.coordinator.loaded(slot, 0.1, self.now)

        self.orders[slot].append(load)

    def update_weights(self, slots, version):
        for slot in slots:
            self.load_weights(slot, version)

    def release(self, slot):
        def hand_over():
            unfinished, self.running[slot] = self.handed_back(Counter(self.running[slot])), []
            del self.weights[slot]
            self.coordinator.released(slot, unfinished, self.now)

        self.orders[slot].append(hand_over)

    def train(self, tickets, version, learning_rate_scale):
        for ticket in tickets:
            assert self.left[ticket.id] == 0
            assert 0 <= version - self.oldest[ticket.id] <= self.highest_limit[ticket.id]
            self.fates[ticket.id] += 1

        def stepped():
            self.trainer_busy = hold = self.rng.random() < 0.5
            self.answers += [resume_trainer] * hold
            self.coordinator.stepped(TrainerReading(self.rng.random(), 0.1, 1), self.now, hold)

        def resume_trainer():
            self.trainer_busy = False
            if self.rng.random() < 0.3:  # an evaluation begins
                self.held = True
                self.coordinator.hold_weights()
                self.answers.append(evaluated)
            self.coordinator.resume_trainer(self.now)

        def evaluated():
            self.held = False
            self.coordinator.free_weights(self.now)

        assert not (self.trainer_busy or self.held)
        self.trainer_busy = True
        self.answers.append(stepped)

    def discard(self, tickets):
        def forget(slot):
            count, self.running[slot] = len(self.running[slot]), []
            self.coordinator.sampled(slot, count, self.now)

        self.discarded |= {ticket.id for ticket in tickets}
        self.fates.update(ticket.id for ticket in tickets)
        for slot in self.scheduler.samplers:
            self.orders[slot].append(partial(forget, slot))

    def resize_trainer(self, trainers):
        assert not self.trainer_busy
        assert min(self.weights, default=99) >= trainers
        self.trainer_busy = True

        def trainer_resized():
            self.trainers, self.trainer_busy = trainers, False
            self.coordinator.trainer_resized(self.now)

        self.answers.append(trainer_resized)

    def after_step(self, seen):
        self.ended_s = self.now
        self.slot_s += sum(seen.slot_s.values())
        if not self.scheduler.ledger.outstanding and self.scheduler.ledger.closed["trained"] >= self.max_groups:
            return None
        if self.rng.random() < 0.15:
            self.policy = self.random_policy()
        knobs = self.random_knobs() if self.rng.random() < 0.4 else seen.knobs
        if knobs.max_staleness > seen.knobs.max_staleness:
            for group in self.scheduler.ledger.outstanding:
                self.highest_limit[group] = max(self.highest_limit[group], knobs.max_staleness)
        return knobs


class EpisodeChaos(Chaos):
    """Each rollout takes several turns, and an environment may fail while its group's other turns are anywhere."""

    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self.limits = self.coordinator.limits = replace(self.limits, max_episodes=20)
        self.ready, self.failed = Counter(), set()

    @property
    def episodes(self):
        return self.rng.randint(1, 30)

    def is_over(self, group):
        return group in self.discarded or group in self.failed

    def open(self, ticket):
        assert self.scheduler.episodes_in_flight <= max(self.scheduler.episodes, self.limits.group_size)
        self.left[ticket.id], self.highest_limit[ticket.id] = self.limits.group_size, self.scheduler.knobs.max_staleness
        self.answers += [partial(self.observe, ticket.id, 0)] * self.limits.group_size

    def observe(self, group, chance_to_end):
        if self.is_over(group):
            return
        if self.rng.random() < 0.01:
            self.failed.add(group)
            self.fates[group] += 1
            self.coordinator.failed(group, self.now)
        elif self.rng.random() < chance_to_end:
            self.left[group] -= 1
            self.answers += [partial(self.score, group)] * (not self.left[group])
        else:
            self.ready[group] += 1
            self.coordinator.turns_ready(group, 1, self.now)

    def generate(self, slot, ticket):
        turns = [ticket.id] * self.ready.pop(ticket.id)
        assert len(turns) == ticket.unfinished and slot not in self.dead
        self.sent.setdefault(slot, []).extend(turns)

        def start():
            del self.sent[slot][: len(turns)]
            self.oldest[ticket.id] = min(self.oldest.get(ticket.id, 10**9), self.weights[slot])
            self.running[slot] += turns

        self.orders[slot].append(start)

    def finish_rollout(self, slot):
        group = self.running[slot].pop(self.rng.randrange(len(self.running[slot])))
        self.answers.append(partial(self.observe, group, 0.6))
        self.coordinator.sampled(slot, 1, self.now)

    def sent_to(self, slot):
        return Counter(self.sent.pop(slot, []))

    def handed_back(self, unfinished):
        self.ready += (unfinished := Counter({g: n for g, n in unfinished.items() if not self.is_over(g)}))
        return unfinished
