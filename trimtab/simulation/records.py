"""Keeps a simulated run's records in memory."""

from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord


class Records:
    def __init__(self) -> None:
        self.steps: list[StepRecord] = []
        self.decisions: list[DecisionRecord] = []

    def step(self, record: StepRecord) -> None:
        self.steps.append(record)

    def decision(self, record: DecisionRecord) -> None:
        self.decisions.append(record)
