"""The shortest word on which two languages differ, by Hopcroft and Karp's search of pairs of states.

Pairs that must agree are merged, so two finite machines need steps only in proportion to the sum of their sizes.
"""

from typing import Any, Literal, NamedTuple

from sizegen._checks import require_count
from sizegen.theory.languages._limits import DEFAULT_LIMITS, Budget, LimitError, Limits
from sizegen.theory.languages._machine import Machine
from sizegen.theory.languages._read import AnyLanguage, machine_of


class Comparison(NamedTuple):
    """What `compare` found.

    Attributes:
        verdict: "equivalent" is always a proof: every pair of states was reached, and none differed.
        witness: A shortest word in just one language, and the first such in the alphabet's order.
        accepted_by: The language that has the witness.
        agree_up_to: When unknown: no word of at most this length is a witness.
        reason: When unknown: why the search stopped.
    """

    verdict: Literal["different", "equivalent", "unknown"]
    witness: str | None = None
    accepted_by: Literal["first", "second"] | None = None
    agree_up_to: int | None = None
    reason: str | None = None


def compare(
    first: AnyLanguage,
    second: AnyLanguage,
    alphabet: str = "ab",
    *,
    max_length: int | None = None,
    empty_word: bool = True,
    limits: Limits = DEFAULT_LIMITS,
) -> Comparison:
    """Finds a shortest witness, proves equivalence, or says how far it got and why it stopped.

    A language is a `Regex`, `Program` or `Grammar`; its text after "regex:", "crasp:" or "cfg:"; a DFA of
    automata-lib; or a function from a word to a Boolean. With `empty_word=False`, that word does not count.
    """
    if max_length is not None:
        require_count("max_length", max_length, minimum=0)
    budget = Budget(limits)
    try:
        machines = [machine_of(language, alphabet, budget) for language in (first, second)]
    except LimitError as error:
        return Comparison("unknown", reason=str(error))
    return search(machines[0], machines[1], alphabet, budget, max_length, empty_word)


def search(
    first: Machine, second: Machine, alphabet: str, budget: Budget, max_length: int | None, empty_word: bool
) -> Comparison:
    def difference(word: str, state: Any) -> Comparison:
        return Comparison("different", word, "first" if first.accepts(state) else "second")

    merged = _Merged()
    if empty_word:
        if first.accepts(first.start) != second.accepts(second.start):
            return difference("", first.start)
        merged.merge(first.start, second.start)
    trail = [(0, "")]  # for each pair, the pair before it and the letter between them
    level, length = [(first.start, second.start, 0)], 0
    try:
        while level:
            if length == max_length:
                raise LimitError(f"stopped at the length limit of {max_length:,}")
            following = []
            for left, right, index in level:
                for letter in alphabet:
                    budget.check(len(trail))
                    pair = first.step(left, letter), second.step(right, letter)
                    if not merged.merge(*pair):
                        continue
                    trail.append((index, letter))
                    if first.accepts(pair[0]) != second.accepts(pair[1]):
                        return difference(_spell(trail), pair[0])
                    following.append((*pair, len(trail) - 1))
            level, length = following, length + 1
    except LimitError as error:
        reasons = dict.fromkeys(filter(None, [str(error), first.undecidable, second.undecidable]))
        return Comparison("unknown", agree_up_to=length, reason="; ".join(reasons))
    return Comparison("equivalent")


def _spell(trail: list[tuple[int, str]]) -> str:
    letters, index = [], len(trail) - 1
    while index:
        index, letter = trail[index]
        letters.append(letter)
    return "".join(reversed(letters))


class _Merged:
    """Disjoint sets of the states of two machines."""

    def __init__(self) -> None:
        self._numbers: tuple[dict[Any, int], dict[Any, int]] = ({}, {})
        self._parents: list[int] = []

    def merge(self, left: Any, right: Any) -> bool:
        """False if they were in one set already."""
        older, newer = sorted((self._root(0, left), self._root(1, right)))
        self._parents[newer] = older
        return older != newer

    def _root(self, side: int, state: Any) -> int:
        parents = self._parents
        node = self._numbers[side].setdefault(state, len(parents))
        if node == len(parents):
            parents.append(node)
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node
