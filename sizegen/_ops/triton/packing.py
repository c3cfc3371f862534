"""Packs a call into the structures that the kernels take."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sizegen._ops.call import Call, Kind, Term
from sizegen.kernels import structs
from sizegen.kernels.structs import Inputs, View


class Packed(NamedTuple):
    inputs: Inputs
    kinds: tuple[int, ...]
    sizes: tuple[int, ...]
    unit: float


def view(tensor: Tensor) -> View:
    """Of a tensor with four dimensions, or three for one number a token."""
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return View(tensor, *strides, *[0] * (4 - len(strides)))


def varies_by_key_alone(call: Call, mask: Tensor) -> bool:
    return mask.shape[2] == 1 and call.segments is None


def pack(call: Call) -> Packed:
    float_mask = any(term.kind == Kind.DENSE and term.tensors[0].is_floating_point() for term in call.terms)
    unit = 1.0 if float_mask else math.log2(math.e)
    terms = [_pack_term(call, term, unit) for term in call.terms]
    inputs = Inputs(
        query=view(call.query),
        key=view(call.key),
        value=view(call.value),
        terms=tuple(term for _, _, term in terms),
        log_mass=None if call.log_mass is None else view(call.log_mass[:, None]),
        row_weight=None if call.row_weight is None else view(call.row_weight[:, None]),
        seed=call.seed,
        scale=float(call.scale),
        dropout_threshold=int(call.dropout * 2**31),
        dropout_gain=1 / (1 - call.dropout),
        heads_per_key=call.query.shape[1] // call.key.shape[1],
    )
    return Packed(inputs, tuple(kind for kind, _, _ in terms), tuple(size for _, size, _ in terms), unit)


def _pack_term(call: Call, term: Term, unit: float) -> tuple[int, int, structs.Term]:
    """The term's kind in the kernels, the size they unroll over, and its tensors."""
    if term.kind == Kind.DENSE:
        (mask,) = term.tensors
        is_flags = mask.dtype == torch.bool
        mask = mask.view(torch.uint8) if is_flags else mask
        if varies_by_key_alone(call, mask):
            kind = structs.KEY_FLAGS if is_flags else structs.KEY_VALUES
            return kind.value, 0, structs.Term(None, None, view(mask.mT))
        kind = structs.PAIR_FLAGS if is_flags else structs.PAIR_VALUES
        return kind.value, 0, structs.Term(None, view(mask), None)
    if term.kind == Kind.LOW_RANK:
        left, right = term.tensors
        return structs.LOW_RANK.value, left.shape[3], structs.Term(None, view(left), view(right))

    table, length = _in_unit(term.tensors[0], unit), term.tensors[0].shape[1]
    if term.kind == Kind.RADIAL:
        rises = table.diff(append=table[:, -1:]).masked_fill(table == -math.inf, 0)
        table = torch.cat([table, rises], 1)
    tables = view(table.contiguous()[None, :, None])
    if term.kind == Kind.OFFSET:
        # Beyond this every pair is clamped anyway, and columns stay within 32 bits.
        span = call.first_row + call.query.shape[2] + call.key.shape[2] + length
        shift = length // 2 - max(-span, min(span, int(term.number)))
        return structs.OFFSET.value, 0, structs.Term(tables, None, None, length, shift)
    if term.kind == Kind.HOPS:
        return (
            structs.HOPS.value,
            32 if length <= 32 else 2**31,
            structs.Term(tables, view(term.tensors[1][None, None]), None, length),
        )
    if term.kind == Kind.WALKS:
        return structs.WALKS.value, length, structs.Term(tables, view(term.tensors[1][:, None]), None)
    if term.kind in (Kind.DISTANCE, Kind.RADIAL):
        axes = term.tensors[1].shape[2]
        rows, keys = (_in_fours(points) for points in term.tensors[1:])
        if term.kind == Kind.DISTANCE:
            return structs.DISTANCE.value, axes, structs.Term(tables, rows, keys)
        return (
            structs.RADIAL.value,
            axes,
            structs.Term(tables, rows, keys, length, (length - 1) / term.number),
        )
    raise NotImplementedError(f"the Triton kernels have no {term.kind.name} term")


def _in_fours(points: Tensor) -> View:
    batch, tokens, axes = points.shape
    padded = points.new_zeros(batch, 1, tokens, axes + -axes % 4)
    padded[:, 0, :, :axes] = points
    return view(padded)


def _in_unit(table: Tensor, unit: float) -> Tensor:
    # finfo.min must not overflow to -inf, which would hide a row that holds nothing else.
    return torch.maximum(table * unit, table.clamp(max=torch.finfo(torch.float32).min))
