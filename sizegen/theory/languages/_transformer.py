"""A C-RASP program as a causal softmax transformer. docs/theory/c-rasp.md explains the construction.

The residual stream has a constant 1, a one-hot token, and coordinates for the nodes of the program. The truth
of each node is a linear form over those, so `not` costs nothing, `and` and `or` cost one ReLU, and a
comparison of counts costs one attention head and one ReLU.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sizegen._attention import attention
from sizegen._checks import require_count
from sizegen.theory.languages._formula import Node
from sizegen.theory.languages._limits import LimitError

if TYPE_CHECKING:
    from sizegen.theory.languages._program import Program

_MOST_NODES = 1000  # the weights are dense matrices
_LARGEST_NUMBER = 2**24  # float64 then tells a head's sign on any word that fits in memory
_MOST_BITS = 32
_HIDDEN = -1000.0  # a logit whose exponential is exactly 0, also in float64
_TIE = 1 + 2.0**-40  # takes a tie away from zero, whichever way the softmax rounded
_TOKENS_AT_ONCE = 2**14
_ONE, _START = 0, 1  # coordinates; those of the letters follow


class ProgramTransformer(nn.Module):
    """Maps tokens `(..., N)` to `(..., N)`: 1 at the end of each prefix that a program accepts, and else 0.

    Token 0 starts every word, and its own output is that of the empty word.

    Attributes:
        letters: Tokens 1, 2, ... stand for these, and the next one for any other letter.
        precision: With p, each head's output is rounded to a multiple of 2^-p. None leaves it in float64.
        embedding, layers, readout: Each layer has attention, whose heads are normalised, and a ReLU MLP.
    """

    def __init__(self, program: "Program", *, precision: int | None = None) -> None:
        super().__init__()
        nodes, letters = program._nodes, program.letters
        self.letters = letters
        self.precision = None if precision is None else require_count("precision", precision, 0, _MOST_BITS)
        circuit = _Circuit(nodes, letters)
        tokens = torch.eye(len(letters) + 2, circuit.width, dtype=torch.float64).roll(_START, 1)
        self.embedding = nn.Embedding.from_pretrained(tokens + circuit.unit(_ONE), freeze=False)
        self.layers = nn.ModuleList(
            _Layer(circuit, circuit.heads[level], circuit.gates[level]) for level in sorted(circuit.gates)
        )
        self.readout = _linear(circuit.result[None])
        self._largest_bound = max(0, *(node.bound for node in nodes))
        self._is_positive = program.is_positive

    @property
    def exact_below(self) -> int | None:
        """It agrees with the program on all words shorter than this; None if rounding limits no length.

        A head that should say yes puts out at least 1 / (n + 1) on n letters, and at least 1 / (bound + 1) if its
        comparison is positive. Rounding turns less than 2^-(p + 1) into 0, which says no.
        """
        if self.precision is None:
            return None
        length = 2 ** (self.precision + 1)
        return None if self._is_positive and self._largest_bound < length else length

    def forward(self, tokens: Tensor) -> Tensor:
        """The verdict on every prefix."""
        state = self.embedding(tokens)
        for layer in self.layers:
            state = layer(state, self.precision)
        return self.readout(state)[..., 0]

    def encode(self, word: str) -> Tensor:
        """The word's `(len(word) + 1,)` tokens."""
        numbers = {letter: number for number, letter in enumerate(self.letters, 1)}
        tokens = [0, *(numbers.get(letter, len(numbers) + 1) for letter in word)]
        return torch.tensor(tokens, device=self.embedding.weight.device)

    @torch.no_grad()
    def accepts(self, words: Iterable[str]) -> list[bool]:
        """Whether it accepts each word. They may differ in length."""
        if isinstance(words, str):
            raise TypeError("accepts takes a list of words")
        words, by_length, accepted = list(words), defaultdict(list), dict[str, bool]()
        for word in dict.fromkeys(words):
            by_length[len(word)].append(word)
        for length, group in by_length.items():
            batches = torch.stack(list(map(self.encode, group))).split(1 + _TOKENS_AT_ONCE // (length + 1))
            outputs = torch.cat([self(batch)[:, -1] for batch in batches])
            accepted |= dict(zip(group, (outputs > 0.5).tolist(), strict=True))
        return [accepted[word] for word in words]


class _Head(NamedTuple):
    """Linear forms for its logit and its value, and the coordinate that gets the sign of its output."""

    key: Tensor
    value: Tensor
    coordinate: int


class _Gate(NamedTuple):
    form: Tensor
    coordinate: int  # that gets its ReLU


class _Truth(NamedTuple):
    form: Tensor
    at_start: int  # its value at token 0
    level: int  # the number of layers that it takes


class _Circuit:
    """The heads and gates of each layer, and the form of the result."""

    def __init__(self, nodes: list[Node], letters: str) -> None:
        if len(nodes) > _MOST_NODES:
            raise LimitError(f"a transformer takes at most {_MOST_NODES:,} subformulas, not {len(nodes):,}")
        if any(sum(map(abs, node.weights)) + abs(node.bound) > _LARGEST_NUMBER for node in nodes):
            raise LimitError(
                f"for a transformer, a comparison's numbers may add up to {_LARGEST_NUMBER:,} at most"
            )
        self._used = _START + len(letters) + 2
        gates = sum(node.kind in ("and", "or", "count") for node in nodes)
        self.width = self._used + gates + sum(min(len(node.weights), 2) for node in nodes)
        self.heads: dict[int, list[_Head]] = defaultdict(list)
        self.gates: dict[int, list[_Gate]] = defaultdict(list)
        truths: list[_Truth] = []
        for node in nodes:
            parts = [truths[part] for part in node.parts]
            if node.kind == "letter":
                truths.append(_Truth(self.unit(_START + 1 + letters.index(node.letter)), 0, 0))
            elif node.kind == "count":
                truths.append(self._count(parts, node.weights, node.bound))
            elif node.kind == "not":
                truths.append(self._not(parts[0]))
            else:
                truths.append(self._and(*parts) if node.kind == "and" else self._or(*parts))
        self.result = truths[-1].form

    def unit(self, coordinate: int) -> Tensor:
        return functional.one_hot(torch.tensor(coordinate), self.width).double()

    def _not(self, part: _Truth) -> _Truth:
        return _Truth(self.unit(_ONE) - part.form, 1 - part.at_start, part.level)

    def _and(self, *parts: _Truth) -> _Truth:
        form = sum((part.form for part in parts), (1 - len(parts)) * self.unit(_ONE))
        return self._gate(form, all(part.at_start for part in parts), _next_level(parts))

    def _or(self, *parts: _Truth) -> _Truth:
        return self._not(self._and(*map(self._not, parts)))

    def _count(self, parts: list[_Truth], weights: tuple[int, ...], bound: int) -> _Truth:
        """Attends evenly to token 0 and to the c positions that count, and gets (2 (sum - bound) + 1) / (c + 1)."""
        counted, start = self._or(*parts) if len(parts) > 1 else parts[0], self.unit(_START)
        key = _HIDDEN * (self.unit(_ONE) - counted.form - (1 - counted.at_start) * start)
        terms = (
            weight * (part.form - part.at_start * start) for part, weight in zip(parts, weights, strict=True)
        )
        head = _Head(key, 2 * sum(terms, (0.5 - bound) * start), self._new_coordinate())
        self.heads[counted.level + 1].append(head)
        return self._gate(self.unit(head.coordinate), bound <= 0, counted.level + 1)

    def _gate(self, form: Tensor, at_start: bool, level: int) -> _Truth:
        self.gates[level].append(gate := _Gate(form, self._new_coordinate()))
        return _Truth(self.unit(gate.coordinate), int(at_start), level)

    def _new_coordinate(self) -> int:
        self._used += 1
        return self._used - 1


def _next_level(parts: Iterable[_Truth]) -> int:
    return 1 + max((part.level for part in parts), default=0)


class _Layer(nn.Module):
    """Heads have one dimension, so normalising one's output leaves its sign. A layer may have none."""

    def __init__(self, circuit: _Circuit, heads: list[_Head], gates: list[_Gate]) -> None:
        super().__init__()
        self.num_heads = len(heads)
        if heads:
            self.query = _linear(circuit.unit(_ONE).repeat(len(heads), 1))
            self.key = _linear(torch.stack([head.key for head in heads]))
            self.value = _linear(torch.stack([head.value for head in heads]))
            self.output = _linear(torch.stack([circuit.unit(head.coordinate) for head in heads], 1))
        self.expand = _linear(torch.stack([gate.form for gate in gates]))
        self.contract = _linear(torch.stack([circuit.unit(gate.coordinate) for gate in gates], 1))

    def forward(self, state: Tensor, precision: int | None) -> Tensor:
        if self.num_heads:
            query, key, value = (linear(state).mT[..., None] for linear in (self.query, self.key, self.value))
            heads = attention(query, key, value, is_causal=True)
            if precision is not None:
                heads = (heads * (2**precision * _TIE)).round() / 2**precision
            state = state + self.output(functional.normalize(heads, dim=-1)[..., 0].mT)
        return state + self.contract(self.expand(state).relu())


def _linear(weight: Tensor) -> nn.Linear:
    """With no draw from torch's generator."""
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear
