"""A site's own log rules, from the entry point group `ranktop.rules`."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import msgspec

from ._diagnosis.rules import RULES, LogRule, Role, Weight
from ._diagnosis.rules.base import FIELD, needle_of, pattern_of
from ._diagnosis.rules.scan import Scanner
from ._findings import Fix
from ._text import one_line

_FIELDS = ("{}", "{:d}", "{rank:d}", "{host}", "{detail}", "{detail:*}")
_SHORTEST_NEEDLE = 6


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A log message of your own, with what it means and how to fix it. See docs/explain.md."""

    name: str
    messages: Sequence[str]
    example: str
    summary: str = ""
    fixes: Sequence[Fix] = ()
    role: Role = Role.CAUSE
    kind: str | None = None  # The default is the rule's name.


def site_rules_on_demand() -> Iterator[LogRule]:
    """Finding them takes 12 ms, for which a launch need not wait."""
    yield from load_site_rules()


@cache
def load_site_rules() -> tuple[LogRule, ...]:
    from importlib.metadata import entry_points  # It is slow to load.

    loaded: list[LogRule] = []
    try:
        points = sorted(entry_points(group="ranktop.rules"), key=lambda point: point.name)
    except Exception as error:  # Any installed package's metadata can be malformed.
        _skip("all site rules", error)
        return ()
    for point in points:
        try:
            value = point.load()
            rules = [value] if isinstance(value, Rule) else list(value)
        except (Exception, SystemExit) as error:
            _skip(f"the rules of {point.value}", error)
            continue
        for number, rule in enumerate(rules, 1):
            try:
                loaded.append(_validated(rule, point.value, (*RULES, *loaded)))
            except (TypeError, ValueError, re.error) as error:
                _skip(f"rule {number} of {point.value}", error)
    return tuple(loaded)


def _skip(what: str, error: BaseException) -> None:
    text = one_line(f"skipped {what}: {type(error).__name__}: {error}", 400)
    logging.getLogger("ranktop").warning("ranktop: %s", text)


def _validated(given: object, source: str, known: Sequence[LogRule]) -> LogRule:
    if not isinstance(given, Rule):
        raise TypeError("it is not a ranktop.probes.Rule")
    rule = msgspec.convert(msgspec.to_builtins(given), Rule)  # This checks every field's type.
    name, kind, messages = rule.name, rule.kind or rule.name, tuple(rule.messages)
    if not all(re.fullmatch("[a-z][a-z0-9-]*", word) for word in (name, kind)):
        raise ValueError("a name or a kind must be small letters, digits and dashes")
    if any(other.name == name for other in known):
        raise ValueError(f"another rule is named {name}")
    if not rule.summary and rule.role is not Role.NOISE:
        raise ValueError(f"{name} has no summary")
    for message in messages:
        if len(needle_of(message)) < _SHORTEST_NEEDLE:
            raise ValueError(f"{message!r} needs {_SHORTEST_NEEDLE} plain characters in a row")
        if any(field[0] not in _FIELDS for field in FIELD.finditer(message)):
            raise ValueError(f"{message!r} has a field that is not one of {' '.join(_FIELDS)}")
        pattern_of(message)  # Refuses a field that occurs twice.
    summary, fixes = rule.summary, tuple(rule.fixes)
    result = LogRule(
        rule.role, name, kind, messages, rule.example, source, summary, fixes, Weight.LOGGED
    )
    if not Scanner([result]).match_line(rule.example):
        raise ValueError(f"{name} doesn't match its own example")
    return result
