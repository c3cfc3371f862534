"""Two classes of C-RASP programs on non-empty binary words, after Chen, Ma and Li. The details are our own.

A member is a row of integer weights, and accepts where its product with a word's statistics is positive.
The statistics are the length n, the number of ones (the alphabet's second letter), and what the class adds.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from sizegen._checks import require_count
from sizegen.theory.languages._compare import search
from sizegen.theory.languages._dfa_class import Complexity
from sizegen.theory.languages._limits import DEFAULT_LIMITS, Budget, LimitError, Limits
from sizegen.theory.languages._machine import check_alphabet
from sizegen.theory.languages._program import Program
from sizegen.theory.languages._read import AnyLanguage, machine_of

_PRODUCTS_AT_ONCE = 2**22


class _ThresholdClass(ABC):
    alphabet: str

    @abstractmethod
    def _members(self, budget: Budget) -> np.ndarray:
        """In order of complexity."""

    @abstractmethod
    def _statistics(self, bits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _program(self, member: list[int]) -> Program: ...

    def interpolate(
        self, target: AnyLanguage, length: int, *, limits: Limits = DEFAULT_LIMITS
    ) -> Program | None:
        """A simplest member that agrees with `target` on all non-empty words up to `length`; None if none does."""
        require_count("length", length, minimum=0)
        budget = Budget(limits)
        labels, members = machine_of(target, self.alphabet, budget), self._members(budget)
        while len(members):  # each word that refutes the simplest member rules out others too
            program = self._program(members[0].tolist())
            guess = machine_of(program, self.alphabet, budget)
            found = search(labels, guess, self.alphabet, budget, length, empty_word=False)
            if found.witness is None:
                if found.agree_up_to not in (None, length):
                    raise LimitError(found.reason)
                return program
            bits = np.array([self.alphabet.index(letter) for letter in found.witness])
            members = members[(members @ self._statistics(bits) > 0) == (found.accepted_by == "first")]
        return None

    def _check_alphabet(self) -> None:
        check_alphabet(self.alphabet)
        if len(self.alphabet) != 2:
            raise ValueError(f"this class needs an alphabet of two letters, got {self.alphabet!r}")

    @property
    def _ones(self) -> str:
        letter = self.alphabet[1]
        return f"#{letter}" if letter.isalnum() and letter.isascii() else f"#'{letter}'"


@dataclass(frozen=True)
class OneLayer(_ThresholdClass):
    """`a * ones > b * n + d`, for integers a > 0, b and d. Complexity is their largest size, up to `precision`."""

    precision: int
    alphabet: str = "ab"

    def __post_init__(self) -> None:
        require_count("precision", self.precision, maximum=48)
        self._check_alphabet()

    def length_complexity(self, *, limits: Limits = DEFAULT_LIMITS) -> Complexity:
        """Exact, because members that agree up to length 3 T^2 + 2 T agree everywhere."""
        budget = Budget(limits)
        per_letter, per_one, constant = self._members(budget).T
        classes, length = np.zeros(len(per_one), dtype=np.int64), 0
        _, first = np.unique(classes, return_index=True)
        for n in range(1, 3 * self.precision**2 + 2 * self.precision + 1):
            budget.check()
            fewest_ones = ((-per_letter * n - constant) // per_one + 1).clip(0, n + 1)
            if (fewest_ones != fewest_ones[first][classes]).any():
                _, first, classes = np.unique(classes * (n + 2) + fewest_ones, True, True)
                length = n
        return Complexity(length, len(first), True, f"O(T^2), with T^2 = {self.precision**2}")

    def _members(self, budget: Budget) -> np.ndarray:
        budget.check(self.precision * (2 * self.precision + 1) ** 2)
        span = np.arange(-self.precision, self.precision + 1)
        members = np.stack(np.meshgrid(span, span[span > 0], span), -1).reshape(-1, 3)
        return members[np.lexsort((abs(members).sum(1), abs(members).max(1)))]

    def _statistics(self, bits: np.ndarray) -> np.ndarray:
        return np.array([len(bits), bits.sum(), 1])

    def _program(self, member: list[int]) -> Program:
        per_letter, per_one, constant = member
        offset = f" {'-' if constant > 0 else '+'} {abs(constant)}" if constant else ""
        return Program(f"{per_one}*{self._ones} > {-per_letter}*#true{offset}")


@dataclass(frozen=True)
class TwoLayer(_ThresholdClass):
    """`sum of lambda_i * #(a_i * ones > b_i * n) > z * n`, over at most `heads` slopes b_i / a_i in (0, 1).

    All are integers, and 0 < z < sum of lambda_i, so no member is constant. Complexity is their largest size,
    up to `precision`, and then the number of heads.
    """

    precision: int
    heads: int = 1
    alphabet: str = "ab"

    def __post_init__(self) -> None:
        require_count("precision", self.precision, minimum=2, maximum=16)
        require_count("heads", self.heads, maximum=8)
        self._check_alphabet()

    def length_complexity(self, *, limits: Limits = DEFAULT_LIMITS) -> Complexity:
        """Exact once words have told all members apart. If a limit comes first, it is a lower bound."""
        budget = Budget(limits)
        members, slopes = self._members(budget), self._fractions()
        bound = f"O(T^O(K)), with T^K = {self.precision**self.heads}"
        # Each group of members that agree so far follows only the counts of its own heads.
        groups = [members] if len(members) > 1 else []
        states = {_heads_of(members): np.zeros((1, members.shape[1]), dtype=np.int64)}
        length, languages = 0, 1
        try:
            for n in itertools.count(1):
                if not groups:
                    break
                states = {heads: _advance(rows, heads, slopes, budget) for heads, rows in states.items()}
                following, undecided = {}, []
                for group in groups:
                    rows = states[_heads_of(group)]
                    parts = _split(group, rows, budget)
                    if len(parts) > 1:
                        length, languages = n, languages + len(parts) - 1
                    for part in (part for part in parts if len(part) > 1):
                        undecided.append(part)
                        following[_heads_of(part)] = rows
                groups, states = undecided, following
        except LimitError as error:
            return Complexity(length, languages, False, bound, str(error))
        return Complexity(length, languages, True, bound)

    def _fractions(self) -> list[Fraction]:
        return sorted({Fraction(b, a) for a in range(2, self.precision + 1) for b in range(1, a)})

    def _members(self, budget: Budget) -> np.ndarray:
        slopes, most = self._fractions(), self.precision
        weights = [weight for weight in range(-most, most + 1) if weight]
        coefficients, count = [], 0
        for k in range(1, min(self.heads, len(slopes)) + 1):
            for z, *lambdas in itertools.product(range(1, most + 1), *[weights] * k):
                budget.check(count)
                if z < sum(lambdas) and math.gcd(z, *lambdas) == 1:
                    coefficients.append((z, lambdas))
                    count += math.comb(len(slopes), k)
        blocks = []
        for z, lambdas in coefficients:
            budget.check(count)
            heads = np.array(list(itertools.combinations(range(len(slopes)), len(lambdas))))
            blocks.append(np.zeros((len(heads), 2 + len(slopes)), dtype=np.int16))
            blocks[-1][:, 0] = -z
            np.put_along_axis(blocks[-1], 2 + heads, lambdas, 1)
        table = np.concatenate(blocks)
        denominators = (table[:, 2:] != 0) * np.array([slope.denominator for slope in slopes], np.int16)
        return table[np.maximum(abs(table).max(1), denominators.max(1)).argsort(kind="stable")]

    def _statistics(self, bits: np.ndarray) -> np.ndarray:
        ones, positions = bits.cumsum(), np.arange(1, len(bits) + 1)
        counts = [
            (slope.denominator * ones > slope.numerator * positions).sum() for slope in self._fractions()
        ]
        return np.array([len(bits), ones[-1], *counts])

    def _program(self, member: list[int]) -> Program:
        terms = [
            f"{weight}*#({slope.denominator}*{self._ones} > {slope.numerator}*#true)"
            for weight, slope in zip(member[2:], self._fractions(), strict=True)
            if weight
        ]
        return Program(f"{' + '.join(terms).replace('+ -', '- ')} > {-member[0]}*#true")


def _heads_of(members: np.ndarray) -> tuple[int, ...]:
    return tuple(np.flatnonzero(members[:, 2:].any(0)).tolist())


def _advance(
    states: np.ndarray, heads: tuple[int, ...], slopes: list[Fraction], budget: Budget
) -> np.ndarray:
    """The distinct statistics of the words that are one letter longer, with other heads' counts left at 0."""
    budget.check(len(states))
    longer = np.zeros((2 * len(states), states.shape[1]), dtype=np.int64)
    n, ones = states[0, 0] + 1, np.concatenate([states[:, 1], states[:, 1] + 1])
    longer[:, 0], longer[:, 1] = n, ones
    key = ones
    for head in heads:
        above = slopes[head].denominator * ones > slopes[head].numerator * n
        longer[:, 2 + head] = np.tile(states[:, 2 + head], 2) + above
        if key.max() > 2**62 // (n + 1):
            key = np.unique(key, return_inverse=True)[1]
        key = key * (n + 1) + longer[:, 2 + head]
    return longer[np.unique(key, return_index=True)[1]]


def _split(members: np.ndarray, states: np.ndarray, budget: Budget) -> list[np.ndarray]:
    """The members, grouped by their answers on these states."""

    def answers() -> Iterator[bytes]:
        step, statistics = max(1, _PRODUCTS_AT_ONCE // len(states)), states.T.astype(np.float64)
        for start in range(0, len(members), step):
            budget.check()
            yield from map(bytes, np.packbits(members[start : start + step] @ statistics > 0, axis=1))

    parts: dict[bytes, list[int]] = {}
    for index, answer in enumerate(answers()):
        parts.setdefault(answer, []).append(index)
    return [members[part] for part in parts.values()]
