"""The address of an Optuna study's database. A password in the URL is never printed or saved."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

STUDY_VARIABLE = "TRIMTAB_STUDY"
PASSWORDS = (re.compile(r"://[^:/]*:(.*)@", re.DOTALL), re.compile(r"(?i)[?&;](?:\w*passw(?:or)?d|pwd)=([^&;]*)"))


@dataclass(frozen=True)
class StudyAddress:
    url: str = field(repr=False)

    @classmethod
    def of(cls, given: str) -> "StudyAddress":
        """Parses a database URL, or the path of an SQLite file."""
        return cls(given if "://" in given else f"sqlite:///{Path(given).resolve()}")

    def __str__(self) -> str:
        shown = self.url
        for pattern in PASSWORDS:
            shown = pattern.sub(_masked, shown)
        return shown

    @property
    def passwords(self) -> list[str]:
        return [password for pattern in PASSWORDS for password in pattern.findall(self.url) if password]

    def scrubbed(self, text: str) -> str:
        """Masks the passwords in `text`, and their pieces: a driver may misread a piece as a host name and quote it."""
        pieces = {piece for word in self.passwords for piece in (word, unquote(word), *re.split("[@/:?]", word))}
        for piece in sorted(filter(None, pieces), key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", "***", text)
        return text


def take_password_off_command_line() -> None:
    """Restarts this command with the study's URL in its environment, if the URL has a password.

    `ps`, Ray and wandb all record command lines.
    """
    arguments = list(sys.orig_argv)
    for index, argument in enumerate(arguments):
        option, equals, url = argument.partition("=")
        count = 1 if equals else 2
        if option == "--study" and StudyAddress(url := url or "".join(arguments[index + 1 : index + 2])).passwords:
            del arguments[index : index + count]
            os.execve(sys.executable, arguments, os.environ | {STUDY_VARIABLE: url})


def _masked(found: re.Match[str]) -> str:
    return found.string[found.start() : found.start(1)] + "***" + found.string[found.end(1) : found.end()]
