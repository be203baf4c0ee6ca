"""Reads the text of an answer as a mathematical value, and compares two such values.

Math-Verify does the parsing and the algebra. Numbers are compared here, because its tolerance is absolute, so that any
two tiny numbers would be equal.
"""

import re
from decimal import Decimal
from typing import Any

import sympy
from math_verify import parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

RELATIVE_TOLERANCE = sympy.Rational(5, 10**6)
TIMEOUT_S = 5
DIGITS = 50

Parsed = list[Any]
"""What Math-Verify returns: the value, if it could parse one, and the text that it came from."""

E_NOTATION = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)[eE][+-]?\d{1,3}(?![\w^]|\.\d)")
SPACED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(\s\d{3})+([.,]\d+)?")
TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {ord("\N{MINUS SIGN}"): ord("-")}
"""Full-width characters, and the typographic minus."""
DELIMITED = re.compile(r"\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]|\*\*(.+)\*\*", re.DOTALL)
CURRENCY = re.compile(r"\\\$|[€£¥₹]|^\$(?=[^$]*$)|(?<=^-)\$|^([^$]*)\$$")
NOUN = r"(?=[A-Za-z]*[aeiouy])[A-Za-z]{3,}"
SYMBOL = r"[kcmnµ]?m|[km]?g|m?[sLl]|hr?s?|ft|in|lbs?|oz|mi|yds?|sq|[mk]ph|rpm|[kMG]?(?:[JNVWK]|Wh|Hz|Pa|eV)|°[CF]?"
UNITS = rf"(?:{NOUN}|{SYMBOL})(?:[ /](?:{NOUN}|{SYMBOL})|\^\{{?-?\d\}}?|[²³])*\.?"
IN_BRACKETS = rf"\((?=[^)]*{NOUN})[A-Za-z .'/-]*\)"
AFTER_A_NUMBER = re.compile(rf"(.*\d|.*10\^\{{-?\d+\}})(?:\s*{IN_BRACKETS}|\s+\({UNITS}\)|\s+{UNITS})")
AFTER_A_FORMULA = re.compile(rf"(.*\}})(?:\s*{IN_BRACKETS}|\s+(?={NOUN}){UNITS})")
"""After a fraction or a root, letters such as L or mgh are algebra, so only a real word is taken for a unit."""
NOT_UNITS = re.compile(
    r"\b(hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|factorial|percent|abc|xyz|sin|cos|tan|log|exp)\b"
)
PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}[ :]+[A-Za-z\d$\\-]")
PLAIN_WORD = re.compile(r"(?!(?:abc|abcd|xyz)$)(?=.*[AEIOUaeiouy])[A-Za-z][a-z]{2,}")
"""Letters such as mgh, nRT or abc are a product, whose order doesn't matter."""


def read_answer(text: str) -> Parsed:
    """Parses text that is meant to be an answer and nothing else. If it is a sentence after all, that is read too.

    An answer may have a unit, a currency sign or e-notation, and may group its thousands with commas or spaces. A plain
    word must have its letters in order, while letters such as `mgh` are a product.
    """
    text = text.translate(TO_ASCII).strip().removesuffix(".")
    if delimited := DELIMITED.fullmatch(text):
        text = delimited[delimited.lastindex or 0].strip()
    text = _without_e_notation(CURRENCY.sub(r"\1", text)).strip()
    unit = AFTER_A_NUMBER.fullmatch(text) or AFTER_A_FORMULA.fullmatch(text)
    if unit and not NOT_UNITS.search(text):
        text = unit[1]
    if SPACED_THOUSANDS.fullmatch(text):  # as LaTeX, 12 345 is 12 + 345
        text = "".join(text.split()).replace(",", ".")
    is_sentence = "$" in text or "\\(" in text or (PROSE.match(text) and re.search(r"\d", text))
    return list((is_sentence and parse(text)) or parse(f"\\boxed{{{text}}}"))


def read_statement(text: str) -> Parsed:
    """Parses the value with which a piece of prose ends."""
    return list(parse(_without_e_notation(text.replace("\N{MINUS SIGN}", "-"))))


def equal(expected: Parsed, given: Parsed) -> bool:
    if not (expected and given) or _is_anagram(str(expected[-1]), str(given[-1])):
        return False
    try:
        wanted, found = timeout(TIMEOUT_S)(lambda: (_numbers(expected[0]), _numbers(given[0])))()
    except TimeoutException:
        return False
    if wanted and found and len(wanted) == len(found):
        if not all(map(_same_number, sorted(wanted), sorted(found))):
            return False
        if _is_real(expected[0]) and _is_real(given[0]):
            return True
    return bool(verify(expected, given))


def _is_anagram(expected: str, given: str) -> bool:
    """Math-Verify reads a word as the product of its letters, so Lien would equal Nile."""
    if not PLAIN_WORD.fullmatch(expected):
        return False
    wanted = list(expected.lower())
    found = re.findall("[a-z]", re.sub(r"\\[A-Za-z]+", "", given).lower())
    return found != wanted and sorted(found) == sorted(wanted)


def _without_e_notation(text: str) -> str:
    """Writes 1e-05 out in full, as in LaTeX it would be Euler's number minus 5."""
    return E_NOTATION.sub(lambda number: format(Decimal(number[0]), "f"), text)


def _is_real(value: Any) -> bool:
    """A percentage doesn't count, because Math-Verify lets 50% stand for both 50 and 0.5."""
    plain = isinstance(value, sympy.Expr) and not value.is_Matrix and not value.has(sympy.UnevaluatedExpr)
    return plain and value.is_number and bool(value.evalf().is_comparable) and bool(value.evalf().is_finite)


def _numbers(value: Any) -> list[Any] | None:
    """Returns the real numbers of which a value consists, with decimals as exact fractions. None if it has more."""
    if isinstance(value, sympy.Eq):
        return _numbers(value.rhs) if value.lhs.is_Symbol else None
    if isinstance(value, sympy.Tuple | sympy.FiniteSet | sympy.Interval):
        parts = [_numbers(part) for part in (value.args[:2] if isinstance(value, sympy.Interval) else value.args)]
        return [number for part in parts for number in part or ()] if all(parts) else None
    if not _is_real(value):
        return None
    exact = value.xreplace({decimal: sympy.Rational(str(decimal)) for decimal in value.atoms(sympy.Float)}).doit()
    return [exact if exact.is_Rational else exact.evalf(DIGITS)]


def _same_number(wanted: Any, found: Any) -> bool:
    """Numbers with equally many decimal places must be equal. Otherwise one may be the other, rounded."""
    rounded = _decimal_places(wanted) != _decimal_places(found)
    return bool(abs(wanted - found) <= abs(wanted) * (RELATIVE_TOLERANCE if rounded else _slack(wanted, found)))


def _slack(*numbers: Any) -> Any:
    return 0 if all(number.is_Rational for number in numbers) else sympy.Rational(1, 10 ** (DIGITS - 10))


def _decimal_places(number: Any) -> int | None:
    """Returns None for a number whose decimals never end."""
    if not number.is_Rational:
        return None
    twos, fives = (int(sympy.multiplicity(prime, number.q)) for prime in (2, 5))
    return max(twos, fives) if 2**twos * 5**fives == number.q else None
