"""The kernels of the terms. That of the encoding called `name` is the module `name` here, which defines:

    Gradients          a NamedTuple with a View, or None, for each operand that has a gradient; Triton
                       hides fields called `values` and `type`
    pack               (operands, numbers, packing) -> its own structure of operands, and a constant SIZE
    add                adds it to a tile of logits, and also returns what `differentiate` would compute again
    bias               in place of `add`, returns the tile to add, which then shares an instruction with the scale
    differentiate      takes its gradients from those of a tile's logits, if it has any

`differentiate` first reduces along the tile's inner side, in float32. It adds the result to buffers that have an
entry for each outer token, or returns it in `sums`, which stay in registers. A kernel is given the buffers of
per-query operands only if it owns queries, those of per-key ones only if it owns keys, and per-head ones either way.

The modules of formulas are written at run time. Their per-head buffers are `SharedSums`, and the first may define
`through_score`, if it replaces the score.

A tile's tokens are consecutive only if `V.ordered` is false.

Optional are `prepare`, which runs once a program and whose plain tuple the others get as `prepared`;
`zero_sums` and `store_sums`, for a term that uses `sums`; `MOST_COLUMNS`, a limit on per-token operands;
`READS_RUNS`, for a term that wants `Packing.in_runs`; `SUMS_BY_TILE` or `SUMS_BY_WARP`, for per-head buffers
with one entry a tile, or one for each of its warps; `SUMS_BY_PASS`, for ones with one entry in all,
where no two pairs read the same column; `SUMS_PER_PARAMETER` and `total`, where several sums are combined into
each per-head gradient (a call with `lse` takes the first alone); `needs_natural_unit`, if its values could
overflow in base 2; and `LOAD`, its demand for registers.

Every kernel must get the same bits from `add`. So where a product meets a sum, write `tl.fma`: the compiler may
fuse them in one kernel and not in another, and beside a logit of 1e10 the difference would overflow `exp`.
"""

import functools
import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any

import triton
import triton.language as tl

from sizegen.kernels.structs import Place, Tile, Tokens
from sizegen.kernels.tiles import zero_vector

NAMES = frozenset(module.name for module in pkgutil.iter_modules(__path__))


@functools.cache
def module_of(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


@triton.constexpr_function
def function_of(variant: Any, index: int, part: str) -> Any:
    """Triton lets this call no Python function. The module was imported when its term was packed."""
    return getattr(sys.modules[f"sizegen.kernels.terms.{variant.kinds[index]}"], part, None)


@triton.jit
def prepare_terms(terms: tl.tuple, place: Place, V: tl.constexpr) -> tl.tuple:
    prepared = ()
    for t in tl.static_range(len(V.kinds)):
        if function_of(V, t, "prepare") is None:
            prepared = prepared + (0,)  # type: ignore[assignment]
        else:
            prepared = prepared + (function_of(V, t, "prepare")(terms[t], place, V),)  # type: ignore[assignment]
    return prepared


@triton.jit
def add_terms(
    products: tl.tensor,
    scale: tl.tensor,
    terms: tl.tuple,
    prepared: tl.tuple,
    tile: Tile,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    # A bare product could be fused with the subtraction of the row's largest logit, which would then not give 0.
    logits = tl.fma(products, scale, 0.0)
    reused = ()
    for t in tl.static_range(len(V.kinds)):
        if function_of(V, t, "bias") is None:
            logits, of_term = function_of(V, t, "add")(
                logits, terms[t], prepared[t], tile, V.sizes[t], V, TRANSPOSED
            )
        else:
            bias, of_term = function_of(V, t, "bias")(terms[t], prepared[t], tile, V.sizes[t], V, TRANSPOSED)
            logits = tl.fma(products, scale, bias) if t == 0 else logits + bias
        reused = reused + (of_term,)  # type: ignore[assignment]
    return logits, reused


@triton.jit
def zero_sums(V: tl.constexpr) -> tl.tuple:
    sums = ()
    for t in tl.static_range(len(V.kinds)):
        if function_of(V, t, "zero_sums") is None:
            sums = sums + (zero_vector(V.outer),)  # type: ignore[assignment]
        else:
            sums = sums + (function_of(V, t, "zero_sums")(V.sizes[t], V),)  # type: ignore[assignment]
    return sums


@triton.jit
def differentiate_terms(
    sums: tl.tuple,
    into: tl.tuple,
    terms: tl.tuple,
    prepared: tl.tuple,
    tile: Tile,
    gradient: tl.tensor,
    reused: tl.tuple,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    new = ()
    for t in tl.static_range(len(V.kinds)):
        if function_of(V, t, "differentiate") is None:
            new = new + (sums[t],)  # type: ignore[assignment]
        else:
            own = function_of(V, t, "differentiate")(
                sums[t], into[t], terms[t], prepared[t], tile, gradient, reused[t], V.sizes[t], V, TRANSPOSED
            )
            new = new + (own,)  # type: ignore[assignment]
    return new


@triton.jit
def score_gradient(
    gradient: tl.tensor,
    terms: tl.tuple,
    tile: Tile,
    reused: tl.tuple,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """That of the product of queries and keys, from that of the logits."""
    if len(V.kinds) > 0:  # noqa: SIM102  (Triton evaluates both sides of an `and`)
        if function_of(V, 0, "through_score") is not None:
            gradient = function_of(V, 0, "through_score")(
                terms[0], tile, gradient, reused[0], V.sizes[0], V, TRANSPOSED
            )
    return gradient


@triton.jit
def store_sums(
    sums: tl.tuple,
    into: tl.tuple,
    terms: tl.tuple,
    prepared: tl.tuple,
    place: Place,
    outer: Tokens,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    for t in tl.static_range(len(V.kinds)):
        if function_of(V, t, "store_sums") is not None:
            function_of(V, t, "store_sums")(sums[t], into[t], terms[t], prepared[t], place, outer, TRANSPOSED)
