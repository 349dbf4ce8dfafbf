"""The syntax of SMT-LIB, and its linear terms. Whatever is malformed raises ValueError."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterator
from decimal import Context, Decimal

import numpy as np

MOST_WORDS = 5_000_000
"""Names, numbers and opening brackets. An input with two limits takes 16."""
ARITHMETIC = Context(prec=700, traps=[])
"""Has digits for the whole range of float64, so that no limit is lost where terms cancel."""
NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")

_DEEPEST = 100
_INDEX = re.compile(r"\[[0-9,]*+\s[0-9,\s]*+\]")
_TOKEN = re.compile(r"([()])([^()]*)")
_ONE, _ZERO, _UNKNOWN = Decimal(1), Decimal(0), Decimal("nan")

Linear = dict[str | None, Decimal]
"""The coefficient of each variable, and under None the constant. NaN where the term is not linear."""


class SExpression(list["SExpression | str"]):
    """What stands between two brackets."""

    __slots__ = ("line",)
    line: int


def commands(text: str) -> Iterator[SExpression]:
    """One at a time, so that a large file is never held as a tree."""
    text = re.sub(r";.*", "", text.replace("\r\n", "\n").replace("\r", "\n"))
    if _count_words(text) > MOST_WORDS:
        raise ValueError(f"it is past the limit of {MOST_WORDS:,} names, numbers and brackets")
    # The leading bracket puts whatever precedes the first command after a token, like all other words.
    stack, line = list[SExpression](), 1
    for token in _TOKEN.finditer(")" + text):
        bracket, rest = token.groups()
        words = (_INDEX.sub(_without_spaces, rest) if "[" in rest else rest).split()
        if bracket == "(":
            if len(stack) >= _DEEPEST:
                raise ValueError(f"line {line} is past the limit of {_DEEPEST} open brackets")
            stack.append(form := SExpression(words))
            form.line = line
        elif len(stack) > 1:
            form = stack.pop()
            stack[-1] += form, *words
        else:
            if stack:
                yield stack.pop()
            elif token.start():
                raise ValueError(f"line {line} has ')' outside any command")
            if words:
                line += rest.partition(words[0])[0].count("\n")
                raise ValueError(f"line {line} has {words[0][:20]!r} outside any command")
        line += rest.count("\n")
    if stack:
        raise ValueError(f"the bracket on line {stack[0].line} is never closed")


def _without_spaces(index: re.Match[str]) -> str:
    return "".join(index[0].split())


def _count_words(text: str) -> int:
    # Spaces and both brackets come first in ASCII.
    in_word = np.frombuffer(text.encode(errors="replace"), np.uint8) > ord(")")
    return text.count("(") + int(np.count_nonzero(in_word[1:] > in_word[:-1]))


def split(form: SExpression | str) -> tuple[str, list[SExpression | str]]:
    if isinstance(form, str):
        raise ValueError(f"{form[:20]!r} stands where a condition belongs")
    if not form or not isinstance(form[0], str):
        raise ValueError(f"a bracket on line {form.line} names no operator")
    return form[0], form[1:]


def linear(term: SExpression | str, variables: Container[str], line: int) -> Linear:
    """To be called in the context `ARITHMETIC`."""
    if isinstance(term, str):
        if term in variables:
            return {term: _ONE}
        if not NUMBER.fullmatch(term):
            raise ValueError(f"{term[:20]!r} on line {line} is neither a number nor declared above")
        return {None: ARITHMETIC.create_decimal(term)}
    head, terms = split(term)
    if head not in ("+", "-", "*", "/") or not terms:
        raise ValueError(f"the {head[:20]!r} on line {term.line} is not understood")
    parts = (linear(each, variables, term.line) for each in terms)
    if head in ("*", "/"):
        return _product(list(parts), divide=head == "/")
    total = {} if head == "-" and len(terms) == 1 else next(parts)
    for part in parts:
        add(total, part, 1 if head == "+" else -1)
    return total


def add(total: Linear, part: Linear, sign: int) -> Linear:
    """In place."""
    for name, value in part.items():
        total[name] = total.get(name, _ZERO) + sign * value
    return total


def _product(parts: list[Linear], *, divide: bool) -> Linear:
    first, *rest = parts if divide else sorted(parts, key=lambda part: part.keys() == {None})
    if all(part.keys() == {None} for part in rest):
        factor = math.prod((part[None] for part in rest), start=_ONE)
        if factor or not divide:
            return {name: value / factor if divide else value * factor for name, value in first.items()}
    return {name: _UNKNOWN for part in parts for name in part}
