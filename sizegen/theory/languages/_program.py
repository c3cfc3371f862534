"""A C-RASP program, its measures, and its evaluation on many words at once."""

from collections.abc import Iterable

import numpy as np

from sizegen.theory.languages._count_machine import count_machine
from sizegen.theory.languages._formula import FormulaReader
from sizegen.theory.languages._limits import DEFAULT_LIMITS, Budget, Limits
from sizegen.theory.languages._machine import Language, Machine, outside
from sizegen.theory.languages._temporal import temporal_text
from sizegen.theory.languages._transformer import ProgramTransformer


class Program(Language):
    """A formula such as `#(#b > #a) == 0 and #a == #b`, after any definitions `name = ...;`.

    `#f` counts the positions so far, this one included, where f holds. The last position decides. On the
    empty word every count is 0 and every letter test is false.

    Attributes:
        text: As it was given.
        letters: Those that it tests, in sorted order.
        size: Its letters, names and operators, plus the bits of its numbers.
        depth: The deepest nesting of counts.
        is_positive: Whether each comparison, with its counts on one side, has weights of one sign.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._reader = FormulaReader(text)
        self._nodes = self._reader.nodes
        self.letters = "".join(sorted(self._reader.letters))
        self.size = self._reader.size
        self.is_positive = all(node.is_positive for node in self._nodes)
        depths: list[int] = []
        for node in self._nodes:
            depths.append((node.kind == "count") + max((depths[part] for part in node.parts), default=0))
        self.depth = depths[-1]

    @property
    def length_bound(self) -> int | None:
        """If a positive program accepts any word, it accepts one of at most this length. None for others."""
        if not self.is_positive:
            return None
        # Keeping the last position, and as many witnesses of each counted formula as can matter, changes no value.
        witnesses: dict[int, int] = {}
        for node in self._nodes:
            for part, weight in zip(node.parts, node.weights, strict=False):
                witnesses[part] = max(witnesses.get(part, 0), -(-node.bound // weight))
        return 1 + sum(witnesses.values())

    def __call__(self, word: str) -> bool:
        """Whether it accepts the word."""
        return bool(self.evaluate([word])[0])

    def evaluate(self, words: Iterable[str]) -> np.ndarray:
        """Whether it accepts each word, as a Boolean array. Words may differ in length, and hold any letters."""
        if isinstance(words, str):
            raise TypeError("evaluate takes a list of words; call the program itself on one word")
        words = list(words)
        if not words:
            return np.zeros(0, dtype=bool)
        # All words lie in one array, each after a blank position that stands for its empty prefix.
        codes = np.frombuffer(" ".join(["", *words]).encode("utf-32-le", "surrogatepass"), dtype="<u4")
        spans = np.fromiter(map(len, words), dtype=np.int64, count=len(words)) + 1
        blanks = spans.cumsum() - spans
        is_letter = np.ones(len(codes), dtype=bool)
        is_letter[blanks] = False

        last_use = {part: index for index, node in enumerate(self._nodes) for part in node.parts}
        values: dict[int, np.ndarray] = {}
        for index, node in enumerate(self._nodes):
            parts = [values[part] for part in node.parts]
            if node.kind == "letter":
                value = (codes == ord(node.letter)) & is_letter
            elif node.kind == "not":
                value = ~parts[0]
            elif node.kind == "count":
                fits = sum(map(abs, node.weights)) * len(codes) < 2**63
                total = np.zeros(len(codes), dtype=np.int64 if fits else object)
                for part, weight in zip(parts, node.weights, strict=True):
                    total += part.astype(total.dtype) * weight
                total = total.cumsum()
                value = total - total[blanks].repeat(spans) >= node.bound
            else:
                value = np.full(len(codes), node.kind == "and")
                for part in parts:
                    value = value & part if node.kind == "and" else value | part
            values[index] = value
            for finished in {part for part in node.parts if last_use[part] == index}:
                del values[finished]
        return value[blanks + spans - 1]

    def to_temporal(self, *, limits: Limits = DEFAULT_LIMITS) -> str:
        """A positive program in past temporal logic, with `once` and `before` in place of counts.

        The text is a program itself. It can be exponentially longer, since thresholds are spelled out.
        """
        if not self.is_positive:
            raise ValueError("only a positive program has a temporal formula; this one compares counts")
        return temporal_text(self._nodes, Budget(limits))

    def to_transformer(self, *, precision: int | None = None) -> ProgramTransformer:
        """A torch transformer that accepts the same words.

        With `precision`, attention's outputs are rounded to so many bits after the point. The transformer's
        `exact_below` then says from what length it may err.
        """
        return ProgramTransformer(self, precision=precision)

    def _machine(self, alphabet: str, budget: Budget) -> Machine:
        for letter, token in self._reader.letters.items():
            if letter not in alphabet:
                raise self._reader.fault(outside(letter, alphabet), token)
        return count_machine(self._nodes)
