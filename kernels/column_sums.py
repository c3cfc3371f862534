"""A table's gradient: for each column, the sum of the logit gradients of the pairs that read it.

The matrix units take these sums, for two columns at a time. In `mma.m16n8k16`, the four lanes of a quad supply
rows g and g + 8 of the left factor, and column g of the right one. If each lane puts its own gradients on the
right, and on the left 1 where their pair reads the column and 0 elsewhere, then entries (g, g) and (g + 8, g) of
the product are the quad's sums for the two columns. No lane needs to know which pairs it holds, so this works in
any layout of a tile that gives each pair to one lane.

The factors are bfloat16, so a gradient is cut into pieces of 8 bits: three for float32 features, which is exact,
and two for half precision. Each warp adds to sums of its own, and so in a fixed order.
"""

import triton
import triton.language as tl

from sizegen.kernels.structs import Tile, View
from sizegen.kernels.tables import INTERPRETED, SHORT, WIDE
from sizegen.kernels.tiles import address


@triton.constexpr_function
def _code(pairs: int, pieces: int, sides: int) -> str:
    """PTX for a lane's `pairs` elements. With 2 `sides`, a second tile of addends goes to the next column.

    Columns are compared two to a register as the float16 numbers with the same bits, whose order is the same. A
    match gives float16's 1, which as a bfloat16 is 1/128.
    """
    sums, last, indices, *addends = (
        [f"${pairs * own + k}" for k in range(pairs)] for own in range(1, 4 + sides)
    )
    twos, parts = range(pairs // 2), [f"{side}_{piece}" for side in range(sides) for piece in range(pieces)]
    totals = {part: [f"d{part}_{k}" for k in range(4)] for part in parts}
    words = ["lane", "at", "lasts", "low", "high", "stop", "below", "m0", "m1", "m2", "m3", "c0", "c1"]
    words += [f"i{k}" for k in twos] + [f"g{part}_{k}" for part in parts for k in twos]
    reals = ["r0", "r1", "x", "y", "carry", *[name for part in parts for name in totals[part]]]
    lines = [
        f".reg .b32 {', '.join(words + reals)};",
        ".reg .b64 row, to;",
        ".reg .pred odd, writes, p;",
    ]

    for k in twos:
        lines.append(f"prmt.b32 i{k}, {indices[2 * k]}, {indices[2 * k + 1]}, 0x5410;")
        for side in range(sides):
            first, second = addends[side][2 * k : 2 * k + 2]
            for piece in range(pieces - 1):
                lines += [
                    f"prmt.b32 g{side}_{piece}_{k}, {first}, {second}, 0x7632;",
                    f"and.b32 x, {first}, 0xffff0000; sub.rn.f32 r0, {first}, x;",
                    f"and.b32 y, {second}, 0xffff0000; sub.rn.f32 r1, {second}, y;",
                ]
                first, second = "r0", "r1"
            lines.append(f"cvt.rn.bf16x2.f32 g{side}_{pieces - 1}_{k}, r1, r0;")

    # The warp visits the columns from `low` to `high`, and then the last one if a pair reads it.
    lines.append(f"mul.lo.u32 lasts, {last[0]}, 0x10001;")
    lines.append("mov.b32 low, lasts; mov.b32 high, 0; mov.b32 below, 0x3c003c00;")
    for k in twos:
        lines += [
            f"min.f16x2 low, low, i{k}; set.lt.f16x2.f16x2 m0, i{k}, lasts; and.b32 below, below, m0;",
            f"mul.f16x2 m0, m0, i{k}; max.f16x2 high, high, m0;",
        ]
    for name, extreme in [("low", "min"), ("high", "max")]:
        lines += [
            f"shr.u32 m0, {name}, 16; and.b32 {name}, {name}, 0xffff; {extreme}.u32 {name}, {name}, m0;",
            f"redux.sync.{extreme}.u32 {name}, {name}, 0xffffffff;",
        ]
    lines += [
        f"add.u32 high, high, {sides - 1}; and.b32 low, low, 0xfffe;",
        "setp.ne.u32 p, below, 0x3c003c00; vote.sync.any.pred p, p, 0xffffffff;",
        f"selp.b32 stop, {last[0]}, high, p;",
        # Lane 0 adds to the even columns of the warp's row, and lane 4 to the odd ones.
        "mov.u32 lane, %tid.x; shr.u32 at, lane, 5;",
        f"mad.lo.u32 at, at, {last[0]}, at; mad.wide.u32 row, at, 4, {sums[0]};",
        "and.b32 at, lane, 27; setp.eq.u32 writes, at, 0;",
        "bfe.u32 lane, lane, 2, 1; setp.ne.u32 odd, lane, 0; mov.b32 carry, 0;",
        "COLUMNS${:uid}:",
        "mul.lo.u32 c0, low, 0x10001; add.u32 c1, c0, 0x10001;",
        *[f"mov.b32 {name}, 0;" for part in parts for name in totals[part]],
    ]
    for k in twos[::2]:
        lines += [f"set.eq.f16x2.f16x2 m{m}, i{k + m // 2}, c{m % 2};" for m in range(4)]
        for part in parts:
            total, right = "{" + ", ".join(totals[part]) + "}", f"{{g{part}_{k}, g{part}_{k + 1}}}"
            operands = f"{total}, {{m0, m1, m2, m3}}, {right}, {total}"
            lines.append(f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {operands};")
    for side in range(sides):
        for name, k in [("r0", 0), ("r1", 2)] if side else [("x", 0), ("y", 2)]:
            for piece in reversed(range(pieces)):
                of_even, of_odd = totals[f"{side}_{piece}"][k : k + 2]
                is_first = piece == pieces - 1
                lines.append(f"selp.b32 {name if is_first else 'm0'}, {of_odd}, {of_even}, odd;")
                lines += [] if is_first else [f"add.rn.f32 {name}, {name}, m0;"]
    if sides == 2:
        lines.append("add.rn.f32 x, x, carry; add.rn.f32 y, y, r0; mov.b32 carry, r1;")
    # The diagonal lies in lanes 0, 4, 9, 13, 18, 22, 27 and 31.
    lines.append("selp.b32 r0, x, y, odd; selp.b32 x, y, x, odd;")
    for source, lanes in [("r0", 4), ("x", 9), ("x", 18)]:
        lines.append(f"shfl.sync.bfly.b32 y, {source}, {lanes}, 31, 0xffffffff; add.rn.f32 x, x, y;")
    lines += [
        "mul.rn.f32 x, x, 0f43000000; add.u32 at, low, lane; mad.wide.u32 to, at, 4, row;",
        f"setp.le.and.u32 p, at, {last[0]}, writes; @p red.relaxed.gpu.global.add.f32 [to], x;",
        f"add.u32 low, low, 2; setp.gt.u32 p, low, high; and.b32 at, {last[0]}, 0xfffe; @p max.u32 low, low, at;",
        "setp.le.u32 p, low, stop; @p bra.uni COLUMNS${:uid};",
    ]
    return "\n".join(["{", *lines, "}"])


@triton.constexpr_function
def _constraints(pairs: int, sides: int) -> str:
    return ",".join(kind for kind in ["=r", "l", "r", "r", *["r"] * sides] for _ in range(pairs))


@triton.jit
def _share(gradient: tl.tensor, index: tl.tensor, past: tl.tensor, column: tl.tensor) -> tl.tensor:
    if past is None:
        return tl.sum(tl.where(index == column, gradient, 0.0))
    else:
        return tl.sum(
            gradient * tl.where(index == column, 1 - past, tl.where(index == column - 1, past, 0.0))
        )


@triton.jit
def _add_one_by_one(
    row: tl.tensor, last: tl.tensor, gradient: tl.tensor, index: tl.tensor, past: tl.tensor
) -> None:
    highest = tl.max(tl.where(index < last, index, -2)) + (0 if past is None else 1)
    lowest, highest = tl.min(index), tl.minimum(highest, last - 1)
    if lowest <= highest:  # Triton prefetches in the outer loop only if no loop stands directly inside it
        for column in range(lowest, highest + 1):
            tl.atomic_add(row + column, _share(gradient, index, past, column), sem="relaxed")
    tl.atomic_add(row + last, _share(gradient, index, past, last), sem="relaxed")


@triton.jit
def add_to_columns(
    sums: View,
    last: tl.tensor,
    tile: Tile,
    gradient: tl.tensor,
    index: tl.tensor,
    past: tl.tensor,
    WIDTH: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """For a term with `SUMS_BY_WARP`. The next column gets the share `past` of a gradient, unless that is None.

    Only the range of columns that the tile reads is visited. The last column stands apart: it holds the
    unreachable or cut-off pairs, often far from the other columns.
    """
    row = address(sums, tile.place.slot, tile.place.head, tile.place.tile * V.warps, 0)
    PAIRS: tl.constexpr = V.outer * V.inner // (32 * V.warps)
    PIECES: tl.constexpr = 2 if V.exact else 3
    if INTERPRETED or WIDTH == WIDE or V.outer < 16 * V.warps:  # several warps may then hold the same pair
        _add_one_by_one(row, last, gradient, index & 0xFFFF if WIDTH == SHORT else index, past)
    else:
        operands = row.to(tl.int64), last, index
        if past is None:
            operands = operands + (gradient.to(tl.int32, bitcast=True),)  # type: ignore[assignment]
        else:
            lower, upper = tl.fma(-past, gradient, gradient), past * gradient
            operands = operands + (lower.to(tl.int32, bitcast=True), upper.to(tl.int32, bitcast=True))  # type: ignore[assignment]
        SIDES: tl.constexpr = 1 if past is None else 2
        tl.inline_asm_elementwise(
            _code(PAIRS, PIECES, SIDES), _constraints(PAIRS, SIDES), operands, tl.int32, False, PAIRS
        )
