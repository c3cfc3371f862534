"""Launches the backward pass, and adds up its programs' partial gradients in a fixed order."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sizegen._attention import blocks
from sizegen._attention.call import Address, Call, Gradients, Softmax
from sizegen._attention.triton import chips
from sizegen._attention.triton.launch import Launch, run_fitted, state_views
from sizegen._attention.triton.packing import Job, as_factor
from sizegen._attention.triton.tilings import Tiling, padded
from sizegen.kernels import formulas, terms
from sizegen.kernels.backward import Saved, key_gradients, prepare_keys, prepare_rows, query_gradients
from sizegen.kernels.structs import View, view


def backward(job: Job, state: Softmax, upstream: Tensor, into: Gradients) -> None:
    at_once = job.tilings.both is not None
    saved = _saved(job, state, upstream)
    by_query: Gradients = {}
    by_key: Gradients = {}
    for address, buffer in into.items():
        (by_key if at_once or _summed_by(job.call, address) == "key" else by_query)[address] = buffer

    def run_queries(launch: Launch) -> None:
        partials = _Partials(launch, by_query)
        of_query = partials.views.get("query")
        launch.run(
            query_gradients, inputs=job.inputs, saved=saved, of_query=of_query, of_terms=partials.of_terms()
        )
        partials.fold()

    def run_keys(launch: Launch) -> None:
        partials = _Partials(launch, by_key)
        of = {f"of_{name}": partials.views.get(name) for name in ("query", "key", "value")}
        bulk = isinstance(of["of_query"], TensorDescriptor)
        launch.run(
            key_gradients, inputs=job.inputs, saved=saved, of_terms=partials.of_terms(), BULK=bulk, **of
        )
        partials.fold()

    sides = job.call.plans or ("queries", "keys")
    if by_query and "queries" in sides:
        run_fitted(job, "queries", run_queries)
    if by_key and "keys" in sides:
        run_fitted(job, "both" if at_once else "keys", run_keys)


def scratch_per_row(call: Call) -> int:
    batch, heads, rows, _ = call.query.shape
    widths = [blocks.width(call, 0, rows) for address in call.trained if _summed_by(call, address) == "pair"]
    return _table_bytes(call) + 4 * batch * heads * sum(widths)


def one_pass_suffices(call: Call) -> bool:
    """The key kernel can add up the query's gradient too, by atomics, so in no fixed order."""
    if (
        torch.are_deterministic_algorithms_enabled()
        or call.trained[:2] != ("query", "key")
        or call.plans is not None
    ):
        return False
    if any(_summed_by(call, address) in ("query", "pair") for address in call.trained[1:]):
        return False
    return _table_bytes(call) * call.key.shape[2] <= blocks.byte_budget(call)


def _summed_by(call: Call, address: Address) -> str:
    """The role of a gradient. That of a mask which all rows share is per key."""
    role, tensor = call.at(address)
    return "key" if role.per == "pair" and tensor.shape[2] == 1 and call.segments is None else role.per


def _is_of_formula(call: Call, address: Address) -> bool:
    return not isinstance(address, str) and call.terms[address[0]].kind._has_program()


def _table_sums(call: Call, address: Any, warps: int = 4) -> tuple[ModuleType, int, int]:
    """For a per-head operand: its term's kernel, its rows of sums a tile (0 for one a token), and their length."""
    module = terms.module_of(call.terms[address[0]].kind._name)
    columns = call.at(address)[1].shape[1] * getattr(module, "SUMS_PER_PARAMETER", 1)
    by_tile = warps if getattr(module, "SUMS_BY_WARP", False) else int(getattr(module, "SUMS_BY_TILE", False))
    return module, by_tile, columns


def _table_bytes(call: Call) -> int:
    """Of per-head partial sums, for each outer token. A tile has at least 16, unless segments cut it short."""
    total = 0
    for address in call.trained:
        if call.at(address)[0].per == "head" and not _is_of_formula(call, address):
            module, by_tile, columns = _table_sums(call, address)
            if getattr(module, "SUMS_BY_PASS", False):
                continue
            total += -(-columns * by_tile // 16) if by_tile and call.segments is None else columns
    return 4 * call.query.shape[0] * call.query.shape[1] * total


class _Partials:
    """Hands a kernel its buffers, one for each split, batch and head, and folds them into the gradients."""

    def __init__(self, launch: Launch, into: Gradients) -> None:
        self.launch, self.call = launch, launch.job.call
        self.pending: list[tuple[Tensor, Tensor]] = []
        self.tables: list[tuple[Tensor, Tensor, ModuleType]] = []
        self.shared: list[tuple[Tensor, formulas.SharedSums]] = []
        self.views = {address: self._view(address, gradient) for address, gradient in into.items()}

    def of_terms(self) -> tuple[Any, ...]:
        own: list[dict[str, Any]] = [{} for _ in self.call.terms]
        for address, buffer in self.views.items():
            if not isinstance(address, str):
                own[address[0]][address[1]] = buffer
        kinds = self.launch.job.variant.kinds
        return tuple(
            [terms.module_of(kind).Gradients(**views) for kind, views in zip(kinds, own, strict=True)]
        )

    def fold(self) -> None:
        for gradient, partials, module in self.tables:
            sums = partials.sum((0, 2))
            if hasattr(module, "total"):
                sums = sums.view(len(sums), gradient.shape[1], -1)
                # The other sums correct the first, if each row's logit gradients add up to zero.
                sums = sums[..., 0] if self.call.lse else module.total(sums)
            gradient += sums.sum_to_size(gradient.shape)
        for gradient, shared in self.shared:
            gradient += formulas.total(shared)
        for gradient, partials in self.pending:
            batch, heads, tokens, columns = gradient.shape
            grouped = partials.view(-1, batch, heads, partials.shape[1] // heads, *partials.shape[2:])
            gradient += grouped.sum_to_size(1, batch, heads, 1, tokens, columns).view(gradient.shape)

    def _view(self, address: Address, gradient: Tensor) -> View | TensorDescriptor | formulas.SharedSums:
        launch, role = self.launch, self.call.at(address)[0]
        if role.per == "head" and _is_of_formula(self.call, address):
            self.shared.append(
                (gradient, formulas.shared_sums(gradient, torch.are_deterministic_algorithms_enabled()))
            )
            return self.shared[-1][1]
        if role.per == "head":
            module, by_tile, columns = _table_sums(self.call, address, launch.tiling.warps)
            tiles, tokens = by_tile * launch.tiles, launch.tokens
            if getattr(module, "SUMS_BY_PASS", False):
                partials = gradient.new_zeros((launch.batch, launch.heads, 1, columns))
            else:
                partials = launch.partials(tiles, columns) if by_tile else launch.partials(columns, tokens).mT
            self.tables.append((gradient, partials, module))
            return view(partials)
        if _summed_by(self.call, address) == "pair":
            width = self.call.key.shape[2] if self.call.segments is None else gradient.shape[3]
            partials = gradient.new_zeros((launch.batch, launch.heads, launch.tokens, width))
            self.pending.append((gradient, partials))
            return view(partials, aligned=launch.job.packing.whole)
        if role.per == "pair":
            return view(self._per_token(gradient.mT, launch.splits, launch.tokens, 1))
        tokens, columns = gradient.shape[2:]
        if not role.heads or _is_of_formula(self.call, address):
            return view(self._per_token(gradient, launch.splits, tokens, columns))
        if address != "query" or launch.job.tilings.both is None:
            return view(self._per_token(gradient, launch.splits, tokens, padded(columns)), aligned=True)
        shared = self._per_token(gradient, 1, tokens, padded(columns))  # every program adds to these rows
        # A descriptor clips a tile at the tensor's end, but not at a segment's. The interpreter cannot add to one.
        if self.call.segments is None and launch.job.chip.capability >= 90 and not chips.is_interpreted():
            return TensorDescriptor.from_tensor(shared, [1, 1, launch.tiling.inner, shared.shape[3]])
        return view(shared, aligned=True)

    def _per_token(self, gradient: Tensor, splits: int, tokens: int, columns: int) -> Tensor:
        shape = (splits * self.launch.batch, self.launch.heads, tokens, columns)
        if gradient.shape == shape:
            return gradient
        partials = gradient.new_zeros(shape)
        self.pending.append((gradient, partials[..., : gradient.shape[3]]))
        return partials


def _saved(job: Job, state: Softmax, upstream: Tensor) -> Saved:
    if job.call.plans is not None:  # they may cover only some of the tokens
        job = job._replace(call=job.call._replace(plans=None), variant=job.variant._replace(ordered=False))
    call, inputs, empty = job.call, job.inputs, state.statistics.new_empty
    batch, heads, rows, _ = call.query.shape
    by_row, of_lse = empty(batch, heads, rows, 4), None
    if call.lse:
        upstream, of_lse = upstream[..., :-1], upstream[..., -1]
    upstream = upstream[:, :, None] if call.pool else upstream.to(call.query.dtype)
    saved = Saved(
        upstream=view(as_factor(upstream), aligned=True),
        rows=view(by_row),
        along_value=view(empty(batch, heads, call.key.shape[2])) if call.pool else None,
    )
    tiling = Tiling(min(64, 4096 // job.variant.value_size), 16, 4, 1)  # a tile of float64 fits the registers
    views = state_views(state._replace(output=as_factor(state.output)))
    Launch(job, "queries", tiling, 1).run_by_tile(
        prepare_rows, state=views, row_weight=inputs.row_weight, saved=saved
    )
    if of_lse is not None:
        by_row[..., 2] -= of_lse
    if call.pool:
        Launch(job, "keys", tiling, 1).run_by_tile(
            prepare_keys, value=inputs.value, heads_per_key=inputs.heads_per_key, saved=saved
        )
    return saved
