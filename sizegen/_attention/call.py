"""The one checked form of a call, which the reference and the kernels all take.

B is the flattened batch, H the query's heads, L the rows and S the keys. A size written `B|1` may be 1, and is
then broadcast. Any tensor may have any strides.
"""

import itertools
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sizegen._attention.plan import Plan, Shape, Side
from sizegen._bias import Role, Term, per_key, per_query

Address = str | tuple[int, str]  # of a feature; or of a term, and of its operand
Gradients = dict[Address, Tensor]  # float32 buffers that a backward pass adds into, shaped as their inputs
FEATURES = {"query": per_query(heads=True), "key": per_key(heads=True), "value": per_key(heads=True)}


class Call(NamedTuple):
    """The logit of a pair is `scale * q.k + log_mass_j`, plus every term.

    A pair is hidden by causality, by a bool term, by a logit of -inf, by a `log_mass` of -inf or by a
    `row_weight` of 0. The last two hold even where a per-pair operand has NaN; the other inputs of such tokens
    are finite. A row with every pair hidden outputs zero, and gives and gets no gradient.
    """

    query: Tensor  # (B, H, L, E)
    key: Tensor  # (B, Hk, S, E); query head h reads head h // (H // Hk)
    value: Tensor  # (B, Hk, S, Ev)
    terms: tuple[Term, ...]  # bool ones come last, so that they hide a NaN of any other
    scale: float
    causal: bool = False
    pool: bool = False  # the result is then the weighted sum of the rows, (B or G, H, Ev)
    dropout: float = 0.0  # in [0, 1)
    seed: Tensor | None = (
        None  # (1,) int64. A kernel's mask depends on it and on (b, h, first_row + i, j) alone.
    )
    log_mass: Tensor | None = None  # (B|1, S), at most 0
    row_weight: Tensor | None = None  # (B|1, L), in [0, 1]: each row's weight in the pooled sum
    # (G + 1,) int64 bounds over all S keys, on the CPU; a segment may be empty. B is then 1, a row sees only
    # its own segment's keys, and the columns of per-pair operands count from that segment's start.
    segments: Tensor | None = None
    first_row: int = 0  # of this block of rows, in the whole call
    row_segments: Tensor | None = None  # bounds over all rows, if those are not `segments`; then not `causal`
    # The result is then at least float32, and has each row's log-sum-exp as one more column. It excludes `pool`.
    lse: bool = False
    trained: tuple[Address, ...] = ()  # what gets a gradient; set inside the op
    # Set by `skipping`, and only to save time: the terms still hide whatever the kernels visit in vain.
    band: tuple[int, int] | None = None  # the least and the greatest j - i that is worth a visit
    plans: dict[Side, Plan] | None = None  # lists of what to visit. A pass leaves out a side that has none.

    def tensors(self) -> list[Tensor]:
        """The features and the operands, in the order of `addresses`."""
        tensors = [self.query, self.key, self.value]
        for term in self.terms:
            tensors += term.operands.values()
        return tensors

    def addresses(self) -> list[Address]:
        return [
            *FEATURES,
            *[(index, name) for index, term in enumerate(self.terms) for name in term.operands],
        ]

    def at(self, address: Address) -> tuple[Role, Tensor]:
        if isinstance(address, str):
            return FEATURES[address], getattr(self, address)
        term = self.terms[address[0]]
        return term.kind._roles[address[1]], term.operands[address[1]]

    def trains_terms(self) -> bool:
        """Their gradients magnify any error in an output, which must then be kept to float32's precision."""
        return bool(self.trained) and not isinstance(self.trained[-1], str)

    def shape(self) -> Shape:
        least, greatest = self.band or (None, None)
        if self.causal:
            greatest = min(greatest or 0, 0)
        bounds = [None if x is None else x.numpy().tobytes() for x in (self.segments, self.row_segments)]
        return Shape(self.query.shape[2], self.key.shape[2], self.first_row, least, greatest, *bounds)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """Of a ragged call's segments: over all rows, and over the keys."""
        assert self.segments is not None
        return self.segments if self.row_segments is None else self.row_segments, self.segments

    def plan(self, side: Side, size: int, dtype: torch.dtype, aligned: bool = False) -> Plan:
        """With tiles of `size` queries; or, for a kernel that sums over queries, of keys."""
        if self.plans is not None:
            return self.plans[side].cut(size, dtype)
        return self.shape().plan(side, size, aligned, dtype, self.query.device)

    def rows(self, start: int, stop: int) -> "Call":
        if stop - start == self.query.shape[2]:  # views cost as much as a small call's arithmetic
            return self
        return self._replace(
            query=self.query[:, :, start:stop],
            terms=tuple([term.take(slice(start, stop)) for term in self.terms]),
            row_weight=None if self.row_weight is None else self.row_weight[:, start:stop],
            first_row=self.first_row + start,
        )

    def split(self, cuts: list[int]) -> list["Call"]:
        """A call of its own for each run of segments, from segment `cuts[i]` up to `cuts[i + 1]`."""
        if self.segments is None or len(cuts) <= 2:
            return [self]
        row_bounds, key_bounds = self.bounds()
        first_rows, first_keys = row_bounds[cuts].tolist(), key_bounds[cuts].tolist()
        rows, keys = (
            [last - first for first, last in itertools.pairwise(x)] for x in (first_rows, first_keys)
        )
        parts = {name: role.split(getattr(self, name), rows, keys) for name, role in FEATURES.items()}
        for name, lengths in (("log_mass", keys), ("row_weight", rows)):
            if getattr(self, name) is not None:
                parts[name] = getattr(self, name).split(lengths, 1)
        terms = [term.kind._split(term, rows, keys) for term in self.terms]
        return [
            self._replace(
                terms=tuple(own[index] for own in terms),
                segments=key_bounds[begin : end + 1] - first_keys[index],
                row_segments=None
                if self.row_segments is None
                else row_bounds[begin : end + 1] - first_rows[index],
                seed=None if self.seed is None else self.seed + first_rows[index],
                **{name: own[index] for name, own in parts.items()},  # type: ignore[arg-type]
            )
            for index, (begin, end) in enumerate(itertools.pairwise(cuts))
        ]


class Softmax(NamedTuple):
    """Each row's softmax over some keys: what the forward pass keeps, and the backward pass reads.

    A block of rows fills its own slice. Two states of the same rows over different keys merge into the state over
    both, with the weights `exp(largest) / reciprocal`; that is how the kernels share a long loop among workers.
    """

    output: Tensor  # (B, H, L, Ev), normalised
    # (2, B, H, L) float32: the largest logit, in the back end's own unit, and the reciprocal of the sum of weights
    # relative to it, which is 0 if no key is visible. One log-sum-exp would lose that sum beside finfo.min.
    statistics: Tensor

    def rows(self, start: int, stop: int) -> "Softmax":
        if stop - start == self.output.shape[2]:
            return self
        return Softmax(self.output[:, :, start:stop], self.statistics[..., start:stop])

    def lse(self, unit: float) -> Tensor:
        """`(B, H, L)` float64: the natural log-sum-exp. `unit` is `Kernels.logit_unit`."""
        largest, reciprocal = self.statistics.double()
        return (largest / unit - reciprocal.log()).where(reciprocal != 0, -torch.inf)


class Kernels(Protocol):
    """A fast back end: a module with these functions. They get no empty call, and only float32 masses.

    Under `torch.use_deterministic_algorithms`, results repeat bit for bit.
    """

    READS_COMPRESSED_PANELS: bool
    SIDES: tuple[Side, ...]  # whose plans the backward pass follows
    PLANS_ON_HOST: bool  # whether C++ orders the tokens, or else torch, on the tensors' device

    def most_columns(self, name: str) -> float:
        """How wide the per-token operands of the term with this name may be; 0 if it has no kernel."""

    def forward(self, call: Call, state: Softmax | None, pooled: Tensor | None) -> None:
        """Fill `state`, and add the pooled result into `pooled`, which is float32."""

    def backward(self, call: Call, state: Softmax, upstream: Tensor, into: Gradients) -> None:
        """`upstream` is the gradient of the call's result. `into` has a buffer for each of `call.trained`.

        With `call.lse`, its last column, times the attention weights, adds to the gradient of the logits.
        """

    def logit_unit(self, call: Call) -> float:
        """What `forward` multiplies the largest logit by, in its statistics."""

    def sifted(self, call: Call) -> Plan:
        """The plan of the call's queries, perhaps without keys that are hidden from a whole tile."""

    def scratch_per_row(self, call: Call) -> int:
        """Bytes a row that `backward` needs beyond a few copies of its inputs; this bounds a block's rows."""


class KernelFailure(RuntimeError):
    """The kernels cannot be trusted with a call, or do not fit the chip. The reference can take it."""


def working_dtype(query: Tensor) -> torch.dtype:
    """That of logits, masses and parameters: half precision is for the features' storage alone."""
    return torch.float64 if query.dtype == torch.float64 else torch.float32
