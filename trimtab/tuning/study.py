"""Opens an Optuna study, and checks that it was made for the same search space."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import make_url
from sqlalchemy.exc import DBAPIError, IntegrityError, SQLAlchemyError

from controller.policy import Policy
from trimtab.config.settings import load_settings, validated
from trimtab.config.shipped import shipped_folder
from trimtab.config.study_address import StudyAddress
from trimtab.errors import InputError, RunError
from trimtab.tuning.space import Space, start_within

FORMAT_VERSION = 1
HEARTBEAT_S = 20
GRACE_S = 300
"""A trial with no heartbeat for `GRACE_S` is marked as failed by the next process that starts a trial."""
OPENING_TRIES = 4
EARLIER_VALUES = {
    "default": [{"learning_rate.max_scale": 4.0, "learning_rate.tolerance": 0.015}],
    "autopilot": [
        {"learning_rate.kl_budget": 0.025, "planner.bias_per_lag": 0.005, "planner.bias_per_kl": 1.5},
        {"learning_rate.kl_budget": 0.0618, "planner.bias_per_lag": 0.0579, "planner.bias_per_kl": 0.522},
    ],
}
"""What each shipped policy had in earlier releases, where that has changed."""
FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)


class Study:
    """An Optuna study. A trial's value is its gain over a reference run of its workload, so workloads can be mixed."""

    def __init__(self, address: StudyAddress, name: str, base: Policy | None) -> None:
        """Without `base`, the base policy is the one stored in the study, or the default policy in a new study."""
        self.address = address
        self.name = name
        self.optuna = _open(address, name)
        with self.guarded():
            stored = self._stored_base()
            if stored:
                base = _as_it_began(base, stored) if base else stored
                self.space = Space(base, self.optuna.user_attrs["trimtab"]["space"])
            else:
                self.space = Space(base or Policy())
                record = {"format_version": FORMAT_VERSION, "base": self.space.base.model_dump()}
                self.optuna.set_user_attr("trimtab", record | {"space": self.space.outline()})
            self._check_space()

    def __str__(self) -> str:
        return f"{self.name!r} in {self.address}"

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause: BaseException | None = error  # Optuna's own clean-up may fail in turn, and hide the first error
            while cause and not isinstance(cause, SQLAlchemyError):
                cause = cause.__context__
            if cause is None:
                raise
            raise RunError(f"the study {self} can't be reached: {_cause(cause, self.address)}") from None

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False, states=states or None)

    def trials_of(self, workload: str, *states: TrialState) -> list[FrozenTrial]:
        return [trial for trial in self.trials(*states) if trial.user_attrs.get("workload") == workload]

    def ranked(self, workload: str) -> list[FrozenTrial]:
        return sorted(self.trials_of(workload, TrialState.COMPLETE), key=lambda trial: -(trial.value or 0))

    def part(self, workload: str) -> optuna.Study:
        """A copy in memory with only one workload's finished trials, as only those can be compared with each other."""
        part = optuna.create_study(direction="maximize")
        part.add_trials(self.trials_of(workload, *FINISHED))
        return part

    def policy_of(self, trial: FrozenTrial) -> Policy:
        """The policy that a trial ran. The first release stored only the searched numbers."""
        if stored := trial.user_attrs.get("policy"):
            return self.stored_policy(stored)
        return self.space.policy(trial.user_attrs["values"])

    def stored_policy(self, stored: dict[str, Any]) -> Policy:
        """The study doesn't fix `[start]` or `[collapse]`, so what today's base policy asks of them comes first."""
        base = self.space.base
        own: dict[str, Any] = {"tune": base.tune}
        if base.collapse != Policy().collapse:
            own["collapse"] = base.collapse.model_dump()
        return start_within(validated(Policy, stored | own, f"a policy in the study {self}"), base)

    @property
    def chosen(self) -> Policy:
        """The policy that `tune` last wrote from this study, or else the base policy."""
        notes = self.optuna.user_attrs
        whole = notes.get("chosen_policy")
        return self.stored_policy(whole) if whole else self.space.policy(notes.get("chosen", {}))

    def choose(self, policy: Policy) -> None:
        self.optuna.set_user_attr("chosen", self.space.values(policy))
        self.optuna.set_user_attr("chosen_policy", policy.model_dump())

    def _stored_base(self) -> Policy | None:
        record = self.optuna.user_attrs.get("trimtab")
        if record is None:
            if self.trials() and "trimtab" not in self.optuna.user_attrs:
                raise InputError(f"the study {self} has trials that Trimtab didn't make; choose another --study-name")
            return None
        if record["format_version"] != FORMAT_VERSION:
            raise InputError(f"the study {self} has format_version {record['format_version']}; upgrade Trimtab")
        return validated(Policy, record["base"], f"the base policy of the study {self}")

    def _check_space(self) -> None:
        """Refuses a study made for another space. A key that the study lacks is from a later release, and allowed."""
        theirs = self.optuna.user_attrs["trimtab"]["space"]
        ours = self.space.outline()
        if changed := [key for key in theirs if key in ours and theirs[key] != ours[key]]:
            key, *others = changed
            more = f" (and {len(others)} more keys differ)" if others else ""
            raise InputError(
                f"the study {self} was made for another search space: {key} is {theirs[key]} there and "
                f"{ours.get(key)} here{more}; use the policy that it began with, or another --study or --study-name"
            )


def _as_it_began(base: Policy, stored: Policy) -> Policy:
    """A study keeps the shipped values that it began with where they have changed since, so that it can go on."""
    for name, releases in EARLIER_VALUES.items():
        shipped = load_settings(Policy, shipped_folder("policies") / f"{name}.toml")
        began_with = {key: value for each in releases for key, value in each.items() if stored.get(key) == value}
        base = base.changed({key: value for key, value in began_with.items() if base.get(key) == shipped.get(key)})
    return base


def _open(address: StudyAddress, name: str) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    if fault := address.fault:
        raise InputError(fault)
    for tries_left in reversed(range(OPENING_TRIES)):
        try:
            storage = optuna.storages.RDBStorage(
                address.url, _engine_options(address), heartbeat_interval=HEARTBEAT_S, grace_period=GRACE_S
            )
            return optuna.create_study(storage=storage, study_name=name, direction="maximize", load_if_exists=True)
        except ImportError as error:
            hint = "install Trimtab with its `postgres` extra" if address.url.startswith("postgres") else "install it"
            cause = address.scrubbed(str(error.__cause__ or error))
            raise InputError(f"the study {address} needs a database driver ({cause}); {hint}") from None
        except Exception as error:  # SQLAlchemy, Alembic and the drivers raise many exception types
            if not (tries_left and _may_be_a_race(error)):
                raise InputError(f"can't open the study {address}: {_cause(error, address)}") from None
            time.sleep(1)
    raise AssertionError("the last try returns or raises")


def _may_be_a_race(error: Exception) -> bool:
    """Two processes that open a new database together both try to create its tables."""
    if isinstance(error, IntegrityError) or "already exists" in str(error):
        return True
    return not isinstance(error, SQLAlchemyError | ValueError | OSError)


def _engine_options(address: StudyAddress) -> dict[str, object]:
    if not address.url.startswith("sqlite"):
        return {"pool_pre_ping": True}  # the connection may have been idle for a week-long run
    if file := make_url(address.url).database:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
    return {"connect_args": {"timeout": 60}}


def _cause(error: BaseException, address: StudyAddress) -> str:
    if isinstance(error, DBAPIError | optuna.exceptions.OptunaError):
        error = error.__cause__ or error
    return address.scrubbed(str(error).strip().partition("\n")[0])
