"""Conditions over probes: `P("a") & ~P("b")` in Python, `a > 2 and not b` in a policy."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

MAX_DEPTH = 50
KEYWORDS = ("and", "or", "not")
COMPARISONS = (">=", "<=", ">", "<")
_BARE_NAME = r"\w[\w.-]*"
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# A comparison and its number are one token, since a name may start with a digit too.
_TOKEN = re.compile(rf"""[<>]=?\s*{_NUMBER}(?![\w.])|{_BARE_NAME}|"[^"]+"|'[^']+'|\S""")


class Predicate:
    def evaluate[Truth: (bool, np.ndarray)](self, decisions: Mapping[str, Truth]) -> Truth:
        """Takes booleans, or boolean arrays or tensors of one length, by each test's `key`, and returns the same."""
        raise NotImplementedError

    def tests(self) -> "Iterator[Test]":
        raise NotImplementedError

    def names(self) -> Iterator[str]:
        return (test.name for test in self.tests())

    def holds(self, scores: Mapping[str, float]) -> bool:
        return self.evaluate({test.key: test.passes(scores.get(test.name, math.nan)) for test in self.tests()})

    def __and__(self, other: "Predicate") -> "Predicate":
        return Joined("and", (self, other)) if isinstance(other, Predicate) else NotImplemented

    def __or__(self, other: "Predicate") -> "Predicate":
        return Joined("or", (self, other)) if isinstance(other, Predicate) else NotImplemented

    def __invert__(self) -> "Predicate":
        return Not(self)

    def __bool__(self) -> bool:
        raise TypeError("combine predicates with &, | and ~, not with and, or and not")


@dataclass(frozen=True)
class Test(Predicate):
    """Compares one probe's score with a number. A probe without a score passes no test."""

    name: str
    comparison: str = ">="
    threshold: float = 0.0

    @cached_property
    def bound(self) -> tuple[float, float]:
        """The test as `sign * score >= bound`."""
        sign = 1.0 if ">" in self.comparison else -1.0
        return sign, sign * self.threshold if "=" in self.comparison else math.nextafter(
            sign * self.threshold, math.inf
        )

    @cached_property
    def key(self) -> str:
        return self.name if self.is_bare else str(self)

    @property
    def is_bare(self) -> bool:
        return (self.comparison, self.threshold) == (">=", 0)

    def passes(self, score: float) -> bool:
        return self.bound[0] * score >= self.bound[1]

    def evaluate[Truth: (bool, np.ndarray)](self, decisions: Mapping[str, Truth]) -> Truth:
        if self.key not in decisions:
            raise KeyError(f"no decision for probe '{self.key}'; got {sorted(decisions)}")
        return decisions[self.key]

    def tests(self) -> "Iterator[Test]":
        yield self

    def __str__(self) -> str:
        is_plain = re.fullmatch(_BARE_NAME, self.name) and self.name not in KEYWORDS
        name = self.name if is_plain else f"'{self.name}'" if '"' in self.name else f'"{self.name}"'
        return name if self.is_bare else f"{name} {self.comparison} {repr(self.threshold).removesuffix('.0')}"


@dataclass(frozen=True, init=False)
class P(Test):
    """True where the named probe fires."""

    def __init__(self, name: str) -> None:
        super().__init__(name)


@dataclass(frozen=True)
class Not(Predicate):
    operand: Predicate

    def evaluate[Truth: (bool, np.ndarray)](self, decisions: Mapping[str, Truth]) -> Truth:
        return self.operand.evaluate(decisions) ^ True

    def tests(self) -> Iterator[Test]:
        return self.operand.tests()

    def __str__(self) -> str:
        return f"not {_nested(self.operand)}"


@dataclass(frozen=True)
class Joined(Predicate):
    word: str
    operands: tuple[Predicate, ...]

    def evaluate[Truth: (bool, np.ndarray)](self, decisions: Mapping[str, Truth]) -> Truth:
        values = [operand.evaluate(decisions) for operand in self.operands]
        return reduce(lambda left, right: left & right if self.word == "and" else left | right, values)

    def tests(self) -> Iterator[Test]:
        for operand in self.operands:
            yield from operand.tests()

    def __str__(self) -> str:
        return f" {self.word} ".join(map(_nested, self.operands))


def _nested(predicate: Predicate) -> str:
    return f"({predicate})" if isinstance(predicate, Joined) else str(predicate)


def parse_predicate(text: str) -> Predicate:
    """A comparison binds tightest, then `not`, then `and`, then `or`. A name with spaces goes in quotes."""
    tokens = _TOKEN.findall(text)[::-1]

    def unexpected(wanted: str) -> ValueError:
        return ValueError(f"expected {wanted} but found {repr(tokens[-1]) if tokens else 'the end'} in {text[:200]!r}")

    def take(token: str) -> bool:
        return bool(tokens and tokens[-1] == token and tokens.pop())

    def joined(word: str, depth: int) -> Predicate:
        operands: list[Predicate] = []
        while not operands or take(word):
            operands.append(joined("and", depth) if word == "or" else operand(depth))
        return Joined(word, tuple(operands)) if len(operands) > 1 else operands[0]

    def test(name: str) -> Test:
        if not tokens or tokens[-1][0] not in "<>":
            return P(name)
        comparison = next(each for each in COMPARISONS if tokens[-1].startswith(each))
        number = tokens.pop().removeprefix(comparison)
        if not number or not math.isfinite(float(number)):
            raise ValueError(f"expected a finite number after '{name} {comparison}' in {text[:200]!r}")
        return Test(name, comparison, float(number))

    def operand(depth: int) -> Predicate:
        if depth > MAX_DEPTH:
            raise ValueError(f"the condition nests more than {MAX_DEPTH} deep")
        if take("not"):
            return Not(operand(depth + 1))
        if take("("):
            inner = joined("or", depth + 1)
            if not take(")"):
                raise unexpected("')'")
            return inner
        if tokens and len(tokens[-1]) > 2 and tokens[-1][0] in "'\"":
            return test(tokens.pop()[1:-1])
        if tokens and tokens[-1] not in KEYWORDS and re.fullmatch(_BARE_NAME, tokens[-1]):
            return test(tokens.pop())
        raise unexpected("a probe name")

    predicate = joined("or", 0)
    if tokens:
        raise unexpected("'and' or 'or'")
    return predicate
