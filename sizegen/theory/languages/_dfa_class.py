"""Learning DFAs from the labels of all words up to a length: the interpolator, and the lengths it needs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from automata.fa.dfa import DFA

from sizegen._checks import require_count
from sizegen.theory.languages._limits import DEFAULT_LIMITS, Budget, LimitError, Limits
from sizegen.theory.languages._machine import Table, check_alphabet, explore, refinements
from sizegen.theory.languages._read import AnyLanguage, machine_of, minimal_dfa


class Complexity(NamedTuple):
    """A class's length complexity.

    Attributes:
        length: The least length up to which any two of its languages differ.
        languages: How many it has.
        exact: If not, a search was stopped, and both numbers are lower bounds.
        bound: The paper's, as text.
        reason: Why the search was stopped.
    """

    length: int
    languages: int
    exact: bool
    bound: str
    reason: str | None = None


class Identification(NamedTuple):
    """What `identify` found.

    Attributes:
        length: From this training length on, no other DFA of at most `states` states fits.
        states: Those of the minimal complete DFA.
        bound: 2 `states` - 2.
    """

    length: int
    states: int
    bound: int


def identify(
    language: AnyLanguage, alphabet: str = "ab", *, limits: Limits = DEFAULT_LIMITS
) -> Identification:
    """The least training length at which every smallest DFA that fits the labels is the right one."""
    budget = Budget(limits)
    table = explore(machine_of(minimal_dfa(language, alphabet, budget), alphabet, budget), alphabet, budget)
    states = len(table.depth)
    # A transition is pinned down once the words through it tell its target from every other state.
    suffix = np.zeros(states, dtype=np.int64)
    for classes in refinements(table.successors, table.accepting, budget):
        suffix += np.bincount(classes)[classes] > 1
    length = int((table.depth[:, None] + 1 + suffix[table.successors]).max()) if states > 1 else 0
    return Identification(length, states, 2 * states - 2)


@dataclass(frozen=True)
class DFAs:
    """Complete DFAs of at most `states` states, or of any number. Complexity is the number of states."""

    states: int | None = None
    alphabet: str = "ab"

    def __post_init__(self) -> None:
        check_alphabet(self.alphabet)
        if self.states is not None:
            require_count("states", self.states)

    def length_complexity(self, *, limits: Limits = DEFAULT_LIMITS) -> Complexity:
        """Computed from every automaton, not from the theorem. Too large a class is refused."""
        if self.states is None:
            raise ValueError("the length complexity needs a number of states")
        states, budget, bound = self.states, Budget(limits), f"2n - 2 = {2 * self.states - 2}"
        try:
            tables = _connected_tables(states, len(self.alphabet), budget)
            # One automaton is made of all tables with all choices of accepting states.
            choices = np.arange(2**states)[:, None] >> np.arange(states) & 1
            starts = np.arange(len(tables) * len(choices)) * states
            successors = (tables.repeat(len(choices), 0) + starts[:, None, None]).reshape(
                -1, len(self.alphabet)
            )
            partitions = refinements(successors, np.tile(choices.ravel(), len(tables)), budget)
            counts = [len(np.unique(classes[starts])) for classes in partitions]
        except LimitError as error:
            error.add_note(f"the theorem gives {bound}")
            raise
        return Complexity(counts.index(counts[-1]), counts[-1], True, bound)

    def interpolate(self, target: AnyLanguage, length: int, *, limits: Limits = DEFAULT_LIMITS) -> DFA | None:
        """A smallest DFA that agrees with `target` on all words up to `length`; None if the class has none."""
        require_count("length", length, minimum=0)
        budget = Budget(limits)
        table = explore(machine_of(target, self.alphabet, budget), self.alphabet, budget, length)
        partitions = list(refinements(table.successors, table.accepting, budget))
        # A state joins the first kept one that the labels cannot tell from it. Kept states all differ on some
        # labelled suffix, so no DFA is smaller.
        joins, kept = np.empty_like(table.depth), np.zeros(0, dtype=np.int64)
        levels = np.split(np.arange(len(joins)), np.flatnonzero(np.diff(table.depth)) + 1)
        for depth, level in enumerate(levels):
            budget.check()
            candidates = np.concatenate([kept, level])
            classes = partitions[min(length - depth, len(partitions) - 1)][candidates]
            _, first, group = np.unique(classes, return_index=True, return_inverse=True)
            joins[level] = candidates[first[group[len(kept) :]]]
            kept = np.concatenate([kept, level[joins[level] == level]])
        if self.states is not None and len(kept) > self.states:
            return None
        successors = np.searchsorted(kept, joins[table.successors[kept]])
        return Table(successors, table.accepting[kept], table.depth[kept]).to_dfa(self.alphabet)


def _connected_tables(states: int, letters: int, budget: Budget) -> np.ndarray:
    """Each transition table that reaches all its states, numbered in order of first appearance.

    They give the languages of smaller automata too, since any state can be split in two.
    """
    copies = states * 2 ** min(states, 64)  # the states that one table adds, over all accepting sets
    budget.check(copies)
    tables, seen = np.zeros((1, 0), dtype=np.int8), np.ones(1, dtype=np.int64)
    for slot in range(states * letters):
        row, target = np.nonzero(np.arange(states) <= seen[:, None])
        seen = np.maximum(seen[row], target + 1)
        alive = seen > min((slot + 1) // letters, states - 1)
        tables, seen = np.column_stack([tables[row], target.astype(np.int8)])[alive], seen[alive]
        budget.check(len(tables) * copies)
    return tables.reshape(-1, states, letters)
