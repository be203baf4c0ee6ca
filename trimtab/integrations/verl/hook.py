"""The entry point that verl loads into each of its processes. It imports nothing heavy until a job asks for Trimtab."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import wrapt

from trimtab.errors import InputError

SECTION = "trimtab"
_met_the_trainer = False


def say(text: str) -> None:
    print(f"Trimtab {text}", file=sys.stderr, flush=True)


@contextmanager
def contained(outcome: str) -> Iterator[None]:
    """A fault in here is printed with what comes of it, and the job goes on."""
    try:
        yield
    except InputError as error:
        say(f"{outcome}, because {error}.")
    except Exception:
        say(f"{outcome}, because of this fault:\n{traceback.format_exc()}")


def _init(method: Callable[[], None], trainer: Any, *_: Any) -> None:
    global _met_the_trainer
    steering = None
    if SECTION in trainer.config:
        _met_the_trainer = True
        with contained("steers nothing"):
            from trimtab.integrations.verl.steering import Steering

            steering = Steering(trainer)
    method()
    if steering:
        steering.start()


def _start_logging(method: Callable[..., None], _: Any, arguments: Any, named: Any) -> None:
    """Every trainer of verl's starts a logger with its config, so this is where the others come to light."""
    if not _met_the_trainer and SECTION in (named.get("config") or {}):
        say("steers nothing, because it knows only the V1 trainers of verl.trainer.main_ppo (trainer.use_v1=True).")
    method(*arguments, **named)


def _when_imported(module: str, method: str, wrapper: Callable[..., Any]) -> None:
    def patch(loaded: ModuleType) -> None:
        with contained("can't steer this version of verl"):
            wrapt.wrap_function_wrapper(loaded, method, wrapper)

    wrapt.register_post_import_hook(patch, module)


_when_imported("verl.trainer.ppo.v1.trainer_base", "PPOTrainer.init", _init)
_when_imported("verl.utils.tracking", "Tracking.__init__", _start_logging)
