"""The address of an Optuna study's database. A password or a token in it is never printed or saved.

A URL may be mistyped in any way, so what is shown is what is known to be harmless, and the rest counts as secret.
"""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

STUDY_VARIABLE = "TRIMTAB_STUDY"
MASK = "***"
SCHEME = re.compile(r"\w[\w+]*://")
PATH_START = re.compile(r"\.{0,2}/(?!/)")
SECRET_NAME = r"\w*(passw(or)?d|pwd|token|secret|key)"
LIKE_A_URL = re.compile(
    rf"://|:.*@|\?.*=|\b{SECRET_NAME}\s*=|^\s*(postgres|mysql|mariadb|mssql|oracle|sqlite)[\w+]*(:|//)",
    re.IGNORECASE | re.DOTALL,
)
PLACE = re.compile(r"(\[[\w:.%]+\]|[\w.,%-]*)(:\d*)?(/[^:;#&=]*)?")
"""A host, a port and a database."""
PLAIN_OPTION = re.compile(r"(host|port|user|dbname|sslmode|(connect_)?timeout|charset|mode|uri)=[\w./:%,-]*")


@dataclass(frozen=True)
class StudyAddress:
    url: str = field(repr=False)

    @classmethod
    def of(cls, given: str) -> "StudyAddress":
        """Takes a database URL, or the path of an SQLite file. A mistyped URL is never taken for a path."""
        is_path = PATH_START.match(given) or not LIKE_A_URL.search(given)
        return cls(f"sqlite:///{Path(given).resolve()}" if is_path else given)

    def __str__(self) -> str:
        return "".join(MASK if is_secret else text for text, is_secret in self._parts())

    @property
    def secrets(self) -> list[str]:
        return [text for text, is_secret in self._parts() if is_secret]

    @property
    def fault(self) -> str | None:
        """Says why the address can't be used, where a driver would take a secret for the name of a host or a file."""
        if not SCHEME.match(self.url):
            return (
                "--study looks like a mistyped URL; write it as postgresql://USER:PASSWORD@HOST/DATABASE, "
                "or start the path of an SQLite file with ./"
            )
        if self._is_ambiguous():
            return (
                f"can't tell where the password in {self} ends; in a password or an option, write @ as %40 and ? as %3F"
            )
        return None

    def scrubbed(self, text: str) -> str:
        """Masks the secrets in `text`, and their words: a driver may quote a secret in part, or escaped."""
        wholes = {form for secret in self.secrets for form in (secret, unquote(secret))}
        words = {word for whole in wholes for word in re.findall(r"\w+", whole)}
        for piece in sorted(wholes | words, key=len, reverse=True):
            alone = len(piece) < 4  # so short a piece is also part of ordinary words
            text = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)" if alone else re.escape(piece), MASK, text)
        return text

    def _is_ambiguous(self) -> bool:
        credentials = self.url.partition("://")[2].rpartition("@")[0]
        user, colon, password = credentials.partition(":")
        if self._is_file() or not colon:
            return False
        return "/" in user or "@" in password or bool(re.search(r"\?\w+=", credentials))

    def _is_file(self) -> bool:
        return bool(re.match(r"sqlite[\w+]*:///", self.url))

    def _parts(self) -> list[tuple[str, bool]]:
        """Splits the URL into its parts, each with whether it is secret."""
        if not SCHEME.match(self.url):
            return [(self.url, True)]
        scheme, slashes, rest = self.url.partition("://")
        parts = [(scheme + slashes, False)]
        credentials, at, after = rest.rpartition("@")
        if at and not self._is_file():
            if re.search(r"[?;]\w+=", credentials):  # the @ may be inside an option
                return [*parts, (rest, True)]
            user, colon, password = credentials.partition(":")
            parts += [(user + colon, False), (password, True), (at, False)]
            rest = after
        place, question_mark, query = rest.partition("?")
        parts += [(place, False)] if self._is_file() else _place_parts(place)
        options = query.split("&") if question_mark else []
        for index, option in enumerate(options):
            parts += [("&" if index else "?", False), *_option_parts(option)]
        return [part for part in parts if part[0]]


def take_password_off_command_line() -> None:
    """Restarts this command with the study's URL in its environment, if the URL has a secret.

    `ps`, Ray and wandb all record command lines.
    """
    arguments = list(sys.orig_argv)
    for index, argument in enumerate(arguments):
        option, equals, url = argument.partition("=")
        count = 1 if equals else 2
        url = url or "".join(arguments[index + 1 : index + 2])
        if option == "--study" and StudyAddress.of(url).secrets:
            del arguments[index : index + count]
            os.execve(sys.executable, arguments, os.environ | {STUDY_VARIABLE: url})


def _place_parts(place: str) -> list[tuple[str, bool]]:
    """Anything odd after the host may be a password, as in `user:password` with the host left out."""
    if PLACE.fullmatch(place):
        return [(place, False)]
    host, *odd = re.split(r"(?<=[^\w.-])", place, maxsplit=1)
    return [(host, False), ("".join(odd), True)]


def _option_parts(option: str) -> list[tuple[str, bool]]:
    """An unknown name is secret too, as it may be the rest of a password that has an & in it."""
    name, equals, value = option.partition("=")
    if re.fullmatch(SECRET_NAME, name, re.IGNORECASE) and equals:
        return [(name + equals, False), (value, True)]
    return [(option, not PLAIN_OPTION.fullmatch(option))]
