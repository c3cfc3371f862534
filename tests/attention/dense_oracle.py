"""Attention on whole L x S matrices, sharing no code with the package, and a comparison against it."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.interpolate
import scipy.sparse
import scipy.sparse.csgraph
import torch

import sizegen
from sizegen import rpe

FEW_NUMBERS = 1024  # the largest error among more than these is steady enough in one draw
DRAWS = 8
HALF_DTYPES = [torch.float16, torch.bfloat16]
_devices = ["cpu"]  # the last is that of the target being checked


class Encoding(NamedTuple):
    tensors: dict  # the differentiable inputs
    make: Callable  # tensors -> the sizegen bias
    dense: Callable  # tensors -> the whole bias matrix


def pair_distances(x, y=None, cell=None):
    """With a cell, by the minimum image convention. One with a matrix for each row of x serves a ragged batch."""
    differences = x[..., :, None, :] - (x if y is None else y)[..., None, :, :]
    if cell is not None:
        cell = cell if cell.ndim == 3 and x.ndim == 2 else cell.unsqueeze(-3)
        fractions = differences @ cell.inverse()
        differences = (fractions - fractions.round()) @ cell
    apart = (differences != 0).any(-1)  # a norm's second derivative is NaN at 0
    return torch.linalg.vector_norm(differences.where(apart[..., None], 1), dim=-1).where(apart, 0)


def _points(rows, cols, batch, dims, periodic=False):
    counts = {"points": rows} if rows == cols else {"points": rows, "key_points": cols}
    if not periodic:
        return {name: torch.rand(*batch, count, dims) for name, count in counts.items()}
    # Over three skewed cells along each axis. No two are half a cell apart, where the distance jumps; nor are
    # two images of each other, where it has a kink.
    cell = 2 * torch.eye(dims) + (torch.rand(*batch, dims, dims) - 0.5) * 2 / dims
    sites = torch.rand(*batch, 1201, dims).argsort(-2)[..., : sum(counts.values()), :]
    points = (sites / 1201 + torch.randint_like(sites, -1, 2)) @ cell
    return dict(zip(counts, points.split(list(counts.values()), -2), strict=True)) | {"cell": cell}


def distance(heads, rows, cols, batch=(), dims=3, periodic=False):
    def dense(weight, points, key_points=None, cell=None):
        return weight[:, None, None] * pair_distances(points, key_points, cell).unsqueeze(-3)

    return Encoding(
        {"weight": 2 * torch.randn(heads), **_points(rows, cols, batch, dims, periodic)}, rpe.Distance, dense
    )


def _cubic_basis(position, knots):
    """What each knot weighs at these positions, from SciPy's Hermite splines; differentiable."""
    slopes = np.gradient(np.eye(knots), axis=0)
    slopes[[0, -1]] = 0
    spline = scipy.interpolate.CubicHermiteSpline(np.arange(knots), np.eye(knots), slopes)
    piece = position.detach().nan_to_num().long().clamp(max=knots - 2)
    powers = torch.from_numpy(spline.c).to(position.dtype)[:, piece]
    return functools.reduce(lambda total, own: total * (position - piece)[..., None] + own, powers)


def radial(heads, rows, cols, batch=(), dims=3, knots=7, cutoff=0.9, periodic=False, types=0, cubic=False):
    of_rows = torch.randint(types, (*batch, rows)) if types else None
    of_keys = torch.randint(types, (*batch, cols)) if types and rows != cols else of_rows

    def dense(table, points, key_points=None, cell=None):
        position = pair_distances(points, key_points, cell).clamp(max=cutoff) * ((knots - 1) / cutoff)
        if cubic:
            basis = _cubic_basis(position, knots)
        else:
            basis = (1 - (position[..., None] - torch.arange(knots)).abs()).relu()

        def read(table):
            if not types:
                return torch.einsum("...ijt,ht->...hij", basis, table)
            left, right = (torch.eye(types, dtype=table.dtype)[z] for z in (of_rows, of_keys))
            pairs = torch.einsum("...ia,habt,...jb->...hijt", left, table, right)
            return (pairs * basis.unsqueeze(-4)).sum(-1)

        hides = table == -math.inf
        return read(table.masked_fill(hides, 0)).masked_fill(read(hides.to(table)) > 0, -math.inf)

    def make(table, **tensors):
        options = {"types": of_rows.to(table.device), "key_types": of_keys.to(table.device)} if types else {}
        return rpe.Radial(
            table=table, **tensors, cutoff=cutoff, interpolation="cubic" if cubic else "linear", **options
        )

    table = torch.randn(heads, types, types, knots) if types else torch.randn(heads, knots)
    return Encoding({"table": table, **_points(rows, cols, batch, dims, periodic)}, make, dense)


def within(heads, rows, cols, batch=(), dims=3, radius=0.6, smooth=False, points=None, periodic=False):
    def dense(points, key_points=None, cell=None):
        lengths = pair_distances(points, key_points, cell).unsqueeze(-3)
        bias = (
            2 * (math.pi / 2 * lengths.where(lengths < radius, 0) / radius).cos().log()
            if smooth
            else 0 * lengths
        )
        return bias.masked_fill(lengths > radius, -math.inf)

    points = _points(rows, cols, batch, dims, periodic) if points is None else {"points": points}
    if smooth:
        return Encoding(points, lambda **t: rpe.Within(**t, radius=radius, smooth=True), dense)
    return with_fixed(Encoding(points, lambda **t: rpe.Within(**t, radius=radius), dense), **points)


def grid(heads, rows, cols, batch=(), reaches=(3, 3, 3), joint=False, side=9):
    coords = torch.randint(-4, side - 4, (*batch, rows, len(reaches)))
    key_coords = coords if rows == cols else torch.randint(-4, side - 4, (*batch, cols, len(reaches)))
    offsets = (key_coords[..., None, :, :] - coords[..., :, None, :]).unbind(-1)
    index = [own.clamp(-reach, reach) + reach for own, reach in zip(offsets, reaches, strict=True)]

    def dense(table):
        bias = table[:, *index] if joint else sum(table[:, axis, own] for axis, own in enumerate(index))
        return bias.movedim(0, -3)

    def make(table):
        return rpe.Grid(coords.to(table.device), table, key_coords=key_coords.to(table.device), joint=joint)

    sides = [2 * reach + 1 for reach in reaches]
    return Encoding({"table": torch.randn(heads, *(sides if joint else (len(sides), sides[0])))}, make, dense)


def with_fixed(encoding, **fixed):
    """Without these among its differentiable inputs."""
    return Encoding(
        {name: x for name, x in encoding.tensors.items() if name not in fixed},
        lambda **t: encoding.make(**t, **{name: x.to(_devices[-1]) for name, x in fixed.items()}),
        lambda **t: encoding.dense(
            **t, **{name: x.to(next(iter(t.values()), x).dtype) for name, x in fixed.items()}
        ),
    )


def window(heads, rows, cols, left=30, right=5, start=0):
    offsets = torch.arange(cols) - torch.arange(start, start + rows)[:, None]
    hidden = (offsets < (-math.inf if left is None else -left)) | (
        offsets > (math.inf if right is None else right)
    )
    dense = torch.zeros(1, rows, cols).masked_fill(hidden, -math.inf)
    return Encoding({}, lambda: rpe.Window(left, right, query_start=start), lambda: dense)


def low_rank(heads, rows, cols, batch=(), rank=3):
    tensors = {"left": torch.randn(*batch, heads, rows, rank), "right": torch.randn(cols, rank) / rank**0.5}
    return Encoding(tensors, rpe.LowRank, lambda left, right: left @ right.mT)


def offset(heads, rows, cols, reach=9, start=0):
    index = np.clip(np.arange(cols) - np.arange(start, start + rows)[:, None], -reach, reach) + reach
    tensors = {"table": torch.randn(heads, 2 * reach + 1)}
    return Encoding(
        tensors, lambda table: rpe.Offset(table, query_start=start), lambda table: table[:, index]
    )


def random_edges(bounds, degree=1.5):
    """Directed edges inside each segment, few enough to leave sinks and unreachable pairs."""
    spans = [(a, b) for a, b in itertools.pairwise(bounds) if a < b]
    return torch.cat([torch.randint(a, b, (2, int(degree * (b - a)))) for a, b in spans], 1)


def _adjacency(edges, nodes):
    matrix = np.zeros((nodes, nodes))
    matrix[edges[0], edges[1]] = 1
    return matrix


def shortest_path(heads, rows, cols, cap=5, bounds=None, edges=None):
    edges = random_edges(bounds or [0, rows]) if edges is None else edges
    hops = scipy.sparse.csgraph.shortest_path(
        scipy.sparse.csr_array(_adjacency(edges, rows)), unweighted=True
    )
    index = np.where(np.isinf(hops), cap + 1, np.minimum(hops, cap)).astype(np.int64)
    graph = sizegen.Graph(edges, rows, directed=True)
    tensors = {"table": torch.randn(heads, cap + 2)}
    return Encoding(
        tensors, lambda table: rpe.ShortestPath(graph.to(table.device), table), lambda table: table[:, index]
    )


def random_walk(heads, rows, cols, steps=(3, 1), bounds=None, degree=3):
    bounds = bounds or [0, rows]
    edges = random_edges(bounds, degree)
    matrix = _adjacency(edges, rows)
    walk = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    sizes = np.repeat(np.diff(bounds), np.diff(bounds))[:, None]
    powers = torch.from_numpy(np.stack([sizes * np.linalg.matrix_power(walk, k) for k in steps]))
    graph = sizegen.Graph(edges, rows, directed=True)
    return Encoding(
        {"weight": torch.randn(heads, len(steps)) * 5 / max(np.diff(bounds))},
        lambda weight: rpe.RandomWalk(graph.to(weight.device), weight, steps),
        lambda weight: torch.einsum("hs,sij->hij", weight, powers.to(weight.dtype)),
    )


def within_segments(encoding, heads, bounds):
    of_graph = encoding in (shortest_path, random_walk)
    return encoding(heads, bounds[-1], bounds[-1], **({"bounds": bounds} if of_graph else {}))


class Wave(rpe.Bias):
    """A user's own encoding."""

    def __init__(self, frequency, row_phase, col_phase):
        self.frequency, self.row_phase, self.col_phase = frequency, row_phase, col_phase

    def block(self, rows, cols):
        return torch.sin(self.frequency[:, None, None] * (self.row_phase[rows, None] - self.col_phase[cols]))


def custom(heads, rows, cols):
    tensors = {
        "frequency": torch.randn(heads),
        "row_phase": torch.randn(rows),
        "col_phase": torch.randn(cols),
    }
    return Encoding(tensors, Wave, lambda **t: Wave(**t).block(slice(None), slice(None)))


def _members(ptr, tokens):
    return (ptr[:-1, None] <= torch.arange(tokens)) & (torch.arange(tokens) < ptr[1:, None])


def dense_attention(
    q,
    k,
    v,
    *,
    mask,
    bias,
    is_causal,
    scale,
    weights,
    ptr,
    pool,
    keep,
    key_ptr=None,
    key_weights=None,
    return_lse=False,
):
    """Products in the inputs' dtype and the softmax in at least float32, as a plain model would have them."""
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    rows, cols = q.shape[-2], k.shape[-2]
    logits = (q @ k.mT).to(wide) * (q.shape[-1] ** -0.5 if scale is None else scale) + bias
    visible = torch.ones(rows, cols, dtype=torch.bool)
    if is_causal:
        visible = visible.tril()
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        logits = logits + mask
    members = torch.ones(1, rows, dtype=wide)
    if ptr is not None:
        members = _members(ptr, rows).to(wide)
        visible = visible & (members.T @ _members(ptr if key_ptr is None else key_ptr, cols).to(wide) > 0)
    if (masses := key_weights if weights is None else weights) is not None:
        logits = logits + masses.to(wide).where(masses > 0, 1).log()[..., None, None, :]
        visible = visible & (masses > 0)[..., None, None, :]
    if weights is not None and rows == cols:
        visible = visible & (weights > 0)[..., None, :, None]
        members = members * weights.to(wide).where(weights > 0, 0)[..., None, None, :]
    logits = logits.masked_fill(~visible, -math.inf)
    output = (torch._safe_softmax(logits, -1) * keep).to(q.dtype) @ v
    if pool is not None:
        total = members.sum(-1, keepdim=True)
        members = members if pool == "sum" else members / total.where(total > 0, 1)
        output = (members @ output.to(wide)).to(q.dtype)
        output = output.squeeze(-2) if ptr is None else output.transpose(0, 1)
    if not return_lse:
        return output
    empty = (logits == -math.inf).all(-1)
    return output, logits.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, -math.inf)


def features(batch, heads, rows, cols, size=16, value_size=None, key_heads=None, dtype=torch.float32):
    key_heads = key_heads or heads
    shapes = [(heads, rows, size), (key_heads, cols, size), (key_heads, cols, value_size or size)]
    return [torch.randn(*batch, *shape).to(dtype) for shape in shapes]


def check(
    target,
    q,
    k,
    v,
    *encodings,
    mask=None,
    weights=None,
    ptr=None,
    wanted=None,
    keep=1,
    call=None,
    moved=(),
    **options,
):
    """Assert that the output and the gradients are about as close to float64 as plain torch's are.

    The limit is four times the sum of plain torch's error and one rounding. On a gradient of a few numbers, either
    can be near zero by luck. So both sides are means over upstream gradients that differ only in their signs.

    Most results stay under twice that sum, and the worst reach a little over three times. Those are pooled gradients,
    where the kernels subtract two rounded dot products that torch sums in another order.

    Masses get a gradient if `wanted` names them. With `return_lse`, the output is followed by the finite `lse`.
    `moved` names inputs whose gradients, along a random direction, are differentiated in place of the output.
    """
    _devices[-1] = target.device
    options = {"is_causal": False, "scale": None, "pool": None, **options}
    inputs = {"q": q, "k": k, "v": v}
    if mask is not None and mask.is_floating_point():
        inputs["mask"] = mask
    for index, encoding in enumerate(encodings):
        inputs |= {f"{name}{index}": tensor for name, tensor in encoding.tensors.items()}
    wanted = list(inputs) if wanted is None else wanted
    given = {"weights": weights, "ptr": ptr}
    given |= {name: options.pop(name) for name in ("key_ptr", "key_weights") if name in options}
    inputs |= {name: x for name, x in given.items() if name in wanted}

    def of_tokens(tensors):
        return {name: tensors.get(name, x) for name, x in given.items()}

    def joined(result):
        if not options.get("return_lse"):
            return result
        output, lse = result
        assert lse.dtype == torch.promote_types(output.dtype, torch.float32)
        return torch.cat([output.flatten(), lse.masked_fill(lse == -math.inf, 0).flatten().to(output.dtype)])

    def of_encodings(tensors, method):
        return [
            getattr(e, method)(**{n: tensors[f"{n}{i}"] for n in e.tensors}) for i, e in enumerate(encodings)
        ]

    def oracle(t):
        bias, own_mask = sum(of_encodings(t, "dense")), t.get("mask", mask)
        return joined(
            dense_attention(
                t["q"], t["k"], t["v"], mask=own_mask, bias=bias, keep=keep, **of_tokens(t), **options
            )
        )

    def ours(t):
        extra = {"attn_mask": t.get("mask", mask), **of_tokens(t)}
        extra = {name: x.to(target.device) for name, x in extra.items() if x is not None}
        bias = sum(of_encodings(t, "make")) if encodings else None
        attend = call or target.attention
        return joined(
            attend(
                t["q"], t["k"], t["v"], bias=bias, enable_gqa=k.shape[-3] != q.shape[-3], **extra, **options
            )
        )

    with torch.no_grad():
        upstream = torch.randn_like(oracle(inputs))

    upstreams = [upstream]
    if any(inputs[name].numel() < FEW_NUMBERS for name in wanted):
        upstreams += [upstream * (2 * torch.randint_like(upstream, 2) - 1) for _ in range(DRAWS - 1)]

    directions = {name: torch.randn_like(inputs[name]) for name in moved}

    def run(function, convert):
        """The output and the gradients by name, each stacked over the upstream gradients."""
        tensors = {name: convert(x).detach().requires_grad_(name in wanted) for name, x in inputs.items()}
        leaves, draws = [tensors[name] for name in wanted], []
        for own in upstreams:
            # A compiled graph runs only once.
            output = draws[0][0] if draws and not call else function(tensors)
            own = own.to(output).detach().requires_grad_(bool(moved))
            if moved:
                firsts = torch.autograd.grad(
                    output, [tensors[name] for name in moved], own, create_graph=True
                )
                along = [directions[name].to(x) for name, x in zip(moved, firsts, strict=True)]
                gradients = torch.autograd.grad(
                    firsts, [*leaves, own], along, retain_graph=True, materialize_grads=True
                )
            else:
                gradients = torch.autograd.grad(output, leaves, own, retain_graph=not call) if leaves else ()
            draws.append((output, *gradients))
        stacks = (torch.stack(same).detach().cpu() for same in zip(*draws, strict=True))
        return dict(zip(["output", *wanted, *["upstream"] * bool(moved)], stacks, strict=True))

    exact, plain = run(oracle, torch.Tensor.double), run(oracle, lambda x: x)
    result = run(ours, lambda x: x.to(target.device))
    for name, expected in exact.items():
        own = result[name]
        assert (own[0].shape, own.dtype) == (expected[0].shape, inputs.get(name, q).dtype), name
        if expected.numel():
            error, theirs = mean_largest(own - expected), mean_largest(plain[name] - expected)
            rounding = torch.finfo(q.dtype).eps * mean_largest(expected)
            assert error <= 4 * (theirs + rounding), f"{name}: error {error:.2e}, plain torch {theirs:.2e}"
    return {name: draws[0] for name, draws in result.items()}


def mean_largest(draws):
    return draws.reshape(len(draws), -1).abs().amax(1).mean()
