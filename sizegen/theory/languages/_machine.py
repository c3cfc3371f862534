"""The one form in which searches see a language: a deterministic machine, made state by state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from automata.fa.dfa import DFA

from sizegen.theory.languages._limits import Budget, LimitError

MAX_LETTERS = 256
MAX_TRANSITIONS = 200_000  # of a DFA handed to automata-lib, which then needs a second or two


class Machine(NamedTuple):
    """States are hashable, and there may be infinitely many."""

    start: Any
    step: Callable[[Any, str], Any]
    accepts: Callable[[Any], bool]
    undecidable: str = ""  # why its states may never run out


class Language(ABC):
    """A language that was read from its `text`."""

    text: str

    @abstractmethod
    def _machine(self, alphabet: str, budget: Budget) -> Machine: ...

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.text!r})"


class Table(NamedTuple):
    """A machine's states, numbered in breadth-first order from 0."""

    successors: np.ndarray  # (states, letters)
    accepting: np.ndarray
    depth: np.ndarray  # the length of the shortest word that leads to each

    def to_dfa(self, alphabet: str) -> DFA:
        if self.successors.size > MAX_TRANSITIONS:
            raise LimitError(f"stopped at the limit of {MAX_TRANSITIONS:,} transitions in a DFA")
        rows = enumerate(self.successors.tolist())
        return DFA(
            states=set(range(len(self.successors))),
            input_symbols=set(alphabet),
            transitions={state: dict(zip(alphabet, row, strict=True)) for state, row in rows},
            initial_state=0,
            final_states=set(np.flatnonzero(self.accepting).tolist()),
        )


def check_alphabet(alphabet: str) -> None:
    if not isinstance(alphabet, str) or not 0 < len(set(alphabet)) == len(alphabet) <= MAX_LETTERS:
        raise ValueError(
            f"the alphabet must be 1 to {MAX_LETTERS} distinct letters, as in 'ab'; got {alphabet!r}"
        )


def outside(letter: str, alphabet: str) -> str:
    return f"the letter {letter!r} is not in the alphabet {alphabet!r}"


def explore(machine: Machine, alphabet: str, budget: Budget, max_depth: int | None = None) -> Table:
    """Every state up to `max_depth`. Those at that depth lead to themselves."""
    number, states, depth, rows = {machine.start: 0}, [machine.start], [0], []
    for index, state in enumerate(states):
        row = []
        for letter in alphabet:
            budget.check(len(states))
            successor = state if depth[index] == max_depth else machine.step(state, letter)
            row.append(number.setdefault(successor, len(states)))
            if row[-1] == len(states):
                states.append(successor)
                depth.append(depth[index] + 1)
        rows.append(row)
    return Table(np.array(rows), np.array([machine.accepts(state) for state in states]), np.array(depth))


def refinements(successors: np.ndarray, accepting: np.ndarray, budget: Budget) -> Iterator[np.ndarray]:
    """Moore's partitions, until they settle: in the k-th, a class's states agree on all words up to length k."""
    classes, count = np.unique(accepting, return_inverse=True)[1], 0
    while classes.max() + 1 > count:
        yield classes.astype(np.int32)
        previous, count = classes, classes.max() + 1
        for column in successors.T:
            budget.check()
            classes = np.unique(classes * count + previous[column], return_inverse=True)[1]
