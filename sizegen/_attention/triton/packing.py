"""Packs a call into the structures that the kernels take."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from sizegen import kernels
from sizegen._attention.call import Call
from sizegen._attention.triton import store
from sizegen._attention.triton.chips import Chip
from sizegen._attention.triton.tilings import Tilings, padded
from sizegen.kernels import terms
from sizegen.kernels.structs import Inputs, Packing, Variant, coded, view

_ALIGNMENT = 16  # of addresses in bytes, and of strides in elements: what Triton tells its compiler of


class Job(NamedTuple):
    """A call, ready to launch."""

    call: Call
    chip: Chip
    tilings: Tilings
    inputs: Inputs
    packing: Packing
    variant: Variant  # without a tiling
    identity: Hashable  # two jobs with the same one, and the same tilings, run the same machine code
    splits: int | None = None  # of each inner loop; by default, as many as fill the chip


def as_factor(tensor: Tensor) -> Tensor:
    """Features for a matrix product: aligned, and padded with zeros.

    From tiles that must be loaded number by number, ptxas 12.8 can make wrong code for sm_90.
    """
    size = tensor.shape[3]
    if size == padded(size) and _is_aligned(tensor, 3):
        return tensor
    copy = (tensor.new_empty if size == padded(size) else tensor.new_zeros)((*tensor.shape[:3], padded(size)))
    copy[..., :size] = tensor
    return copy


def _is_aligned(tensor: Tensor, contiguous_axis: int) -> bool:
    misaligned = tensor.data_ptr()
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        misaligned |= stride if size > 1 and axis != contiguous_axis else 0
    return misaligned % _ALIGNMENT == 0 and tensor.stride(contiguous_axis) == 1


def has_whole_tiles(call: Call, tilings: Tilings) -> bool:
    """Such calls get kernels of their own, which mask no loads and read per-pair operands in vectors."""
    lengths = call.query.shape[2] | call.key.shape[2] | call.first_row  # every side is a power of two
    if call.segments is not None or call.plans is not None or lengths % tilings.longest_side():
        return False
    if tilings != tilings.narrowed() and any(term.kind._name == "radial" for term in call.terms):
        return False  # without the branch that hides a tile's end, ptxas spills this kernel's registers
    return all(
        _is_aligned(tensor, 3) or _is_aligned(tensor, 2)
        for term in call.terms
        for name, tensor in term.operands.items()
        if term.kind._roles[name].per == "pair"
    )


def matmul_precision(call: Call) -> str:
    """Three TF32 products keep nearly all of float32's digits."""
    allows_tf32 = call.query.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allows_tf32 else "tf32x3"


def logit_unit(call: Call) -> float:
    """Logits are kept in base 2, which saves a product, unless a term could overflow that."""
    for term in call.terms:
        if term.kind._has_program():
            if term.program()[-1].dtype != "bool":
                return 1.0
            continue
        needs_natural_unit = getattr(terms.module_of(term.kind._name), "needs_natural_unit", None)
        if needs_natural_unit is not None and needs_natural_unit(term.operands):
            return 1.0
    return math.log2(math.e)


def pack(call: Call, chip: Chip, tilings: Tilings, whole: bool, precision: str) -> Job:
    in_runs = call.plans is None and any(
        getattr(terms.module_of(term.kind._name), "READS_RUNS", False) for term in call.terms
    )
    packing = Packing(logit_unit(call), whole, call.segments is not None, in_runs)
    plan = None if call.plans is None else next(iter(call.plans.values()))
    structs, sizes, files = [], [], []
    forms: list[Hashable] = []
    for term in call.terms:
        operands = dict(term.in_float32())
        for name, role in term.kind._roles.items():
            tensor = term.operands[name]
            if term.kind._has_program():
                forms.append(
                    (tensor.dtype, tensor.shape[-1] == 1, torch.are_deterministic_algorithms_enabled())
                )
            elif role.per == "pair":
                forms.append(
                    (tensor.dtype, tensor.shape[2] == 1, tensor.shape[3] == 1, tensor.stride(3) == 1)
                )
            elif role.heads:
                operands[name] = as_factor(tensor)
            elif role.coordinates:
                forms.append(tensor.dtype)
        module = terms.module_of(term.kind._name)
        struct, size = module.pack(operands, term.numbers, packing)
        files.append(module.__file__)
        structs.append(struct)
        sizes.append(int(size))

    query, key, value = as_factor(call.query), as_factor(call.key), as_factor(call.value)
    inputs = Inputs(
        query=view(query, aligned=True),
        key=view(key, aligned=True),
        value=view(value, aligned=True),
        terms=tuple(structs),
        log_mass=None if call.log_mass is None else view(call.log_mass[:, None]),
        row_weight=None if call.row_weight is None else view(call.row_weight[:, None]),
        seed=call.seed,
        scale=float(call.scale),
        dropout_threshold=coded(int(call.dropout * 2**29)),
        dropout_gain=1 / (1 - call.dropout),
        heads_per_key=coded(query.shape[1] // key.shape[1]),
    )
    variant = Variant(
        size=query.shape[3],
        value_size=value.shape[3],
        outer=0,
        inner=0,
        pool=call.pool,
        unit=packing.unit,
        kinds=tuple([term.kind._name for term in call.terms]),
        sizes=tuple(sizes),
        sources=store.digest(kernels.__file__, terms.__file__, *files),
        precision=precision,
        exact=query.dtype != torch.float32 and call.trains_terms(),
        causal=call.causal,
        whole=whole,
        ordered=plan is not None and plan.outer_order is not None,
        visits=plan is not None and plan.visits is not None,
    )
    absent = (call.log_mass is None, call.row_weight is None, call.seed is None, call.segments is None)
    identity = (chip, query.dtype, variant, tuple(forms), absent, call.trained)
    return Job(call, chip, tilings, inputs, packing, variant, identity)
