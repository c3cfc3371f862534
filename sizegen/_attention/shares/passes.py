"""The forward and backward passes of a rank's rows, which meet the shares of keys one after another.

The forward pass merges the shares' softmax states. From the merged state, the backward pass gets each pair's true
weight, so it needs no share's output and no second forward pass.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sizegen._attention import backends, passes, replay
from sizegen._attention.call import FEATURES, Call, Softmax, working_dtype
from sizegen._attention.plan import Side
from sizegen._attention.shares import plain
from sizegen._attention.shares.pieces import pieces
from sizegen._attention.shares.whole import Whole
from sizegen._attention.unfused import Unfused
from sizegen._modes import without_autocast


def _calls(
    whole: Whole, own: slice, share: slice, features: Sequence[Tensor], sides: Sequence[Side]
) -> Iterator[tuple[slice, slice, Call]]:
    """Each piece with its features, and its place in them."""
    query, key, value = features
    for rows, keys, call in pieces(whole, own, share, sides):
        rows = slice(rows.start - own.start, rows.stop - own.start)
        keys = slice(keys.start - share.start, keys.stop - share.start)
        yield rows, keys, call._replace(query=query[:, :, rows], key=key[:, :, keys], value=value[:, :, keys])
        del call


class Forward:
    def __init__(self, whole: Whole, own: slice, query: Tensor, value_size: int, precise: bool) -> None:
        """Outputs are `precise` if a bias is trained; see `Call.trains_terms`."""
        self.whole, self.own, self.query, self.precise = whole, own, query, precise
        shape = query.shape[:3]
        self.output = query.new_zeros((*shape, value_size), dtype=working_dtype(query))
        self.largest = query.new_full(shape, -torch.inf, dtype=torch.float64)
        self.total = query.new_zeros(shape, dtype=torch.float64)  # of the weights, relative to the largest

    def add(self, share: slice, key: Tensor, value: Tensor) -> None:
        whole = self.whole

        def probe(call: Call, unfused: list[Unfused]) -> Tensor:
            rows = Forward(whole._replace(call=call, unfused=unfused), self.own, self.query, 1, False)
            rows._attend(share, key, key.new_ones((*key.shape[:3], 1)))
            return rows.output

        with whole.lending((self.query, key), (self.own.start, share.start)):
            self._attend(share, key, value)
            if whole.functions is not None:
                whole.functions.require_no_fault(whole.call, whole.unfused, probe)

    def result(self) -> Softmax:
        """Its statistics are float64, in natural units, which every back end's survive unchanged."""
        weight = self.whole.call.row_weight
        seen = self.total != 0 if weight is None else (self.total != 0) & (weight[:, None, self.own] > 0)
        statistics = torch.stack([self.largest, self.total.reciprocal()]).where(seen, 0)
        return Softmax(self.output if self.precise else self.output.to(self.query.dtype), statistics)

    def _attend(self, share: slice, key: Tensor, value: Tensor) -> None:
        for rows, _, call in _calls(self.whole, self.own, share, (self.query, key, value), ("queries",)):
            with without_autocast(key.device):
                self._merge(rows, *self._state(call._replace(lse=False)))
            del call

    def _state(self, call: Call) -> tuple[Softmax, float]:
        if self.whole.backend == "reference":
            return plain.forward(call), 1.0
        kernels = backends.load(self.whole.backend)
        state, _ = passes.forward(kernels, call._replace(trained=tuple(call.addresses()) * self.precise))
        assert state is not None
        return state, kernels.logit_unit(call)

    def _merge(self, rows: slice, state: Softmax, unit: float) -> None:
        largest, reciprocal = state.statistics.double()
        seen = reciprocal != 0
        largest = (largest / unit).where(seen, -torch.inf)
        before, so_far = self.largest[..., rows], self.total[..., rows]
        merged = torch.maximum(before, largest)
        old = (so_far * (before - merged).exp()).where(so_far != 0, 0)
        new = ((largest - merged).exp() / reciprocal).where(seen, 0)
        total = old + new
        old, new = (
            (part / total).where(total != 0, 0).to(self.output.dtype)[..., None] for part in (old, new)
        )
        self.output[:, :, rows].mul_(old).addcmul_(state.output, new)
        self.largest[..., rows], self.total[..., rows] = merged, total


class Backward:
    """Its results are this rank's parts. Those of `trained` collect in the `grad` of `leaves`."""

    def __init__(
        self,
        whole: Whole,
        own: slice,
        query: Tensor,
        state: tuple[Tensor, Tensor],
        upstream: Tensor,
        wanted: Sequence[bool],
        trained: Sequence[Tensor],
    ) -> None:
        """`wanted` flags the features. The last column of `upstream` is the gradient of the log-sum-exp."""
        self.leaves = [tensor.detach().requires_grad_() for tensor in trained]
        by_id = dict(zip(map(id, trained), self.leaves, strict=True))
        call, unfused = replay.mapped(lambda tensor: by_id.get(id(tensor), tensor), whole.call, whole.unfused)
        self.whole = whole._replace(call=call, unfused=unfused)
        self.own, self.query, self.state, self.wanted = own, query, Softmax(*state), wanted
        # A row that sees no key gives no gradient, even where a later layer sends it NaN.
        self.upstream = upstream.where(self.state.statistics[1, ..., None] != 0, 0)
        self.of_query: Tensor | None = None

    def add(self, share: slice, key: Tensor, value: Tensor) -> list[Tensor | None]:
        """Returns the gradients of `key` and `value`; None is zero."""
        features, sums = (self.query, key, value), [self.of_query, None, None]
        fused = self.whole.backend != "reference"
        sides = backends.load(self.whole.backend).SIDES if fused else plain.SIDES
        with torch.enable_grad(), self.whole.lending(features, (self.own.start, share.start), self.wanted):
            for rows, keys, call in _calls(
                self.whole, self.own, share, [x.detach() for x in features], sides
            ):
                self._require_known_leaves(call)
                with without_autocast(key.device):
                    gradients = (self._fused if fused else self._plain)(call, rows)
                for index, tokens in enumerate((rows, keys, keys)):
                    sums[index] = added(sums[index], gradients[index], tokens, features[index])
                del call, gradients
            for index, leaf in enumerate(self.whole.lent()):
                sums[index] = added(sums[index], leaf.grad, slice(None), leaf)
        self.of_query = sums[0]
        return sums[1:]

    def _require_known_leaves(self, call: Call) -> None:
        """Any other would get one rank's part of its gradient."""
        known = set(map(id, self.leaves + self.whole.lent()))
        if any(not replay.leaves_of(x.view_as(x)) <= known for x in call.tensors()[3:] if x.requires_grad):
            raise RuntimeError(
                "the ranks cannot sum the gradient of a tensor. A bias or function must read the same trained "
                "tensors in every block, and hand an autograd.Function tensor.view_as(tensor), not the tensor itself"
            )

    def _fused(self, call: Call, rows: slice) -> list[Tensor | None]:
        kernels, tensors = backends.load(self.whole.backend), call.tensors()
        wanted = [*self.wanted, *[tensor.requires_grad for tensor in tensors[3:]]]
        trained = tuple(address for address, flag in zip(call.addresses(), wanted, strict=True) if flag)
        if not trained:
            return [None] * len(FEATURES)
        output, (largest, reciprocal) = self.state.rows(rows.start, rows.stop)
        state = Softmax(output, torch.stack([largest * kernels.logit_unit(call), reciprocal]).float())
        # `lse` also tells the kernels that a row's logit gradients need not sum to zero, as within a share.
        call = call._replace(trained=trained, lse=True)
        with torch.no_grad():
            found = iter(passes.backward(kernels, call, state, self.upstream[:, :, rows]))
        gradients = [next(found) if flag else None for flag in wanted]
        if any(wanted[3:]):
            reached = [pair for pair in zip(tensors[3:], gradients[3:], strict=True) if pair[1] is not None]
            torch.autograd.backward(*zip(*reached, strict=True))  # type: ignore[arg-type]
        return gradients[:3]

    def _plain(self, call: Call, rows: slice) -> list[Tensor | None]:
        features = {
            name: getattr(call, name).detach().requires_grad_(flag)
            for name, flag in zip(FEATURES, self.wanted, strict=True)
        }
        output, statistics = self.state.rows(rows.start, rows.stop)
        state = Softmax(output.detach(), statistics.to(working_dtype(call.query)))
        total = plain.surrogate(call._replace(**features), state, self.upstream[:, :, rows])
        if total.requires_grad:
            total.backward()
        return [tensor.grad for tensor in features.values()]


def added(total: Tensor | None, part: Tensor | None, tokens: slice, like: Tensor) -> Tensor | None:
    """Adds the gradient of some tokens to that of `like`, in place and in at least float32. None is zero."""
    if part is None:
        return total
    if total is None and part.shape == like.shape:
        return part
    dtype = working_dtype(like)
    total = like.new_zeros(like.shape, dtype=dtype) if total is None else total.to(dtype)
    total[:, :, tokens] += part
    return total
