"""Finds the flat dicts of metrics in a log, printed by Python or as JSON, over any number of lines.

Neither `json` nor `ast.literal_eval` reads them, as they hold values such as `nan` and `np.float64(1.5)`.
"""

import re
from collections.abc import Iterator

from trimtab.advise.fields import VALUE, Values, amounts

BRACE = re.compile(r"([{}])")
ITEM = re.compile(rf"""['"]([^'"]{{1,200}})['"]\s*:\s*['"]?{VALUE}['"]?\s*(?:,|$)""")
"""`transformers` prints its numbers as strings."""
LEAD_CHARACTERS = 100
MAX_DICT_CHARACTERS = 200_000


class Dicts:
    """Yields only dicts that mention one of `markers`. Lines are joined as they are, which undoes a terminal's wrap."""

    def __init__(self, *markers: str) -> None:
        self._marker = re.compile("|".join(map(re.escape, markers)))
        self._lead = ""
        """The last characters before the dict that is open, or before the next one."""
        self._body: str | None = None
        """The text of the dict that is open."""
        self._cut = 0

    @property
    def cut(self) -> int:
        """The number of such dicts that began and never ended."""
        return self._cut + 1 if self._is_wanted() else self._cut

    def feed(self, line: str) -> Iterator[tuple[str, Values]]:
        """Yields each dict that ends on this line, after the text that came just before it."""
        leaves_a_dict_open = line.rfind("{") > line.rfind("}")
        if self._body is None and not leaves_a_dict_open and not self._marker.search(line):
            self._extend_lead(line)  # most lines need nothing more
            return
        for part in BRACE.split(line):
            if part == "{":
                self._abandon()
                self._body = ""
            elif self._body is None:
                self._extend_lead(part)
            elif part == "}":
                if self._is_wanted():
                    yield self._lead, amounts({key: float(value) for key, value in ITEM.findall(self._body)})
                self._lead = ""
                self._body = None
            else:
                self._body += part
                if len(self._body) > MAX_DICT_CHARACTERS:
                    self._abandon()

    def _extend_lead(self, text: str) -> None:
        self._lead = (self._lead + text[-LEAD_CHARACTERS:])[-LEAD_CHARACTERS:]

    def _is_wanted(self) -> bool:
        return bool(self._marker.search(self._body or ""))

    def _abandon(self) -> None:
        if self._body is not None:
            self._cut = self.cut
            self._lead = self._body[-LEAD_CHARACTERS:]
            self._body = None
