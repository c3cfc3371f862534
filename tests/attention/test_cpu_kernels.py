"""The C++ back end at its own interface: layouts, block edges and rounding that public calls rarely reach."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sizegen
from sizegen import _native, rpe
from sizegen._attention import cpu
from sizegen._attention.call import Call, Softmax
from sizegen._bias import KINDS, Dense, Term


@pytest.fixture(params=_native.supported_instruction_sets())
def every_instruction_set(request, monkeypatch):
    monkeypatch.setenv("SIZEGEN_ISA", request.param)


pytestmark = pytest.mark.usefixtures("every_instruction_set")


def make_call(rows, keys, *terms, heads=2, size=8, **fields):
    query, key, value = (torch.randn(1, heads, n, size) for n in (rows, keys, keys))
    return Call(query, key, value, terms, size**-0.5)._replace(**fields)


def term_of(name, numbers=None, **operands):
    return Term(KINDS[name], operands, numbers or {})


def differentiable(call):
    """The addresses of the features, and of the operands that have a gradient."""
    return [a for a in call.addresses() if call.at(a)[1].is_floating_point() and a[1] != "walks"]


def forward(call):
    shape = call.query.shape[:3]
    output = call.query.new_full((*shape, call.value.shape[3]), torch.nan)
    rows = Softmax(output, torch.full((2, *shape), torch.nan))
    cpu.forward(call, rows, None)
    return rows


def run(call, upstream):
    """The output, pooled if `upstream` is, and then every gradient."""
    rows = forward(call)
    result = rows.output
    if upstream.dim() == 3:
        result = torch.zeros_like(upstream)
        cpu.forward(call, None, result)
    into = {address: torch.zeros(call.at(address)[1].shape) for address in differentiable(call)}
    cpu.backward(call._replace(pool=upstream.dim() == 3), rows, upstream, into)
    return [result, *into.values()]


def check(call, bias=lambda: 0, pooled=False):
    """Compare with float64, and with plain float32. `bias` maps the terms' differentiable tensors to logits."""
    upstream = torch.randn(call.query.shape[:2] + call.query.shape[2 + pooled :])
    inputs = [call.at(address)[1] for address in differentiable(call)]

    def plain(dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        query, key, value, *parameters = leaves
        logits = call.scale * query @ key.mT + bias(*parameters)
        if call.causal:
            future = torch.ones(logits.shape[2:], dtype=torch.bool).triu(call.first_row + 1)
            logits = logits.masked_fill(future, -torch.inf)
        output = logits.softmax(-1) @ value
        output = output.sum(2) if pooled else output
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(dtype))]

    results = zip(run(call, upstream), plain(torch.float32), plain(torch.float64), strict=True)
    for index, (ours, single, exact) in enumerate(results):
        allowed = 4 * ((single - exact).abs().max() + torch.finfo().eps * exact.abs().max())
        assert (ours - exact).abs().max() <= allowed, f"result {index}"


def laid_out(tensor, layout):
    if layout == "rows-contiguous":
        return tensor.mT.contiguous().mT
    if layout == "gapped":
        return tensor.repeat_interleave(2, -1)[..., ::2]
    return tensor


LAYOUTS = pytest.mark.parametrize("layout", ["keys-contiguous", "rows-contiguous", "gapped"])
# Enough keys for several blocks, and a last tile that is short both ways.
ROWS, KEYS = 83, 1101


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.bool], ids=str)
def test_dense_layouts(layout, dtype):
    if dtype == torch.bool:
        mask = laid_out(torch.rand(1, 1, ROWS, KEYS) < 0.5, layout)
        check(make_call(ROWS, KEYS, Dense.term(mask)), lambda: torch.where(mask, 0, -torch.inf))
    else:
        mask = laid_out(torch.randn(1, 1, ROWS, KEYS).to(dtype), layout)
        check(make_call(ROWS, KEYS, Dense.term(mask)), lambda mask: mask)


@pytest.mark.parametrize("distinct", [1, 3])
def test_hops_with_few_distances_in_a_tile(distinct):
    hops = torch.arange(KEYS) // 64 + torch.randint(distinct, (ROWS, KEYS))
    term = term_of(
        "hops",
        {"listed": False},
        table=torch.randn(2, 20),
        hops=laid_out(hops.byte(), "rows-contiguous")[None, None],
    )
    check(make_call(ROWS, KEYS, term), lambda table: table[:, hops])


@LAYOUTS
@pytest.mark.parametrize(
    ("dtype", "entries"), [*((torch.uint8, n) for n in (8, 9, 17, 33, 65, 256)), (torch.int32, 700)], ids=str
)
def test_hops_layouts_and_table_sizes(layout, dtype, entries):
    hops = torch.randint(entries, (ROWS, KEYS))
    term = term_of(
        "hops",
        {"listed": False},
        table=torch.randn(2, entries),
        hops=laid_out(hops.to(dtype), layout)[None, None],
    )
    check(make_call(ROWS, KEYS, term), lambda table: table[:, hops])


@pytest.mark.parametrize(
    "layout", ["keys-contiguous", "rows-contiguous", "gapped", "tiled", "tiled-from-lane-50"]
)
@pytest.mark.parametrize("causal", [False, True])
def test_walks_layouts(layout, causal):
    walks = torch.rand(8, ROWS, KEYS) * (torch.rand(8, ROWS, KEYS) < torch.rand(ROWS, 1) * 2 - 0.5)
    weight = torch.randn(2, 8)
    term = term_of("walks", weight=weight, walks=laid_out(walks, layout)[:, None])
    if layout.startswith("tiled"):
        places = torch.arange(ROWS) + (0 if layout == "tiled" else 50)
        bands, tiles = int(places[-1]) // 64 + 1, -(-KEYS // 64)
        step, row, key = walks.nonzero().T
        row = places[row]
        lists = (step * bands + row // 64) * tiles + key // 64
        ends = lists.bincount(minlength=8 * bands * tiles).cumsum(0)
        starts = torch.cat([ends.new_zeros(1), ends]).unfold(0, tiles + 1, tiles).contiguous()
        entries = torch.stack([(key % 64 * 64 + row % 64).int(), walks[walks != 0].view(torch.int32)], 1)
        tensors = {"starts": starts.view(8, bands, -1), "entries": entries[lists.argsort()]}
        term = term_of("tiled_walks", weight=weight, places=places.view(1, 1, -1, 1), **tensors)
    call = make_call(ROWS, KEYS, term, causal=causal, first_row=1000)
    check(call, lambda weight: torch.einsum("hs,sij->hij", weight, walks.to(weight.dtype)))


@pytest.mark.parametrize("knots", [2, 8, 9, 17, 33, 65, 200])
def test_radial_table_sizes(knots):
    # The grid spans the table. On it a distance is exact and never at a knot, where the slope would depend
    # on rounding.
    cells = 5 * knots
    x, y = torch.randint(cells, (1, 1, ROWS, 1)) / 512, (torch.randint(cells, (1, 1, 300, 1)) + 0.5) / 512
    term = term_of(
        "radial", {"cutoff": (knots - 1) / 128}, table=torch.randn(2, knots), points=x, key_points=y
    )

    def bias(table, x, y):
        position = ((x[0, 0] - y[0, 0].T).abs() * 128).clamp(max=knots - 1)
        knot = position.long().clamp(max=knots - 2)
        return torch.lerp(table[:, knot], table[:, knot + 1], position - knot)

    check(make_call(ROWS, 300, term), bias)


@pytest.mark.parametrize(("reach", "shift"), [(5, 0), (300, -70), (3000, 40), (700, 900)])
def test_offsets_of_a_later_block(reach, shift):
    positions = torch.arange(ROWS)[:, None] + 600 + shift
    index = (torch.arange(KEYS) - positions).clamp(-reach, reach) + reach
    term = term_of("offset", {"query_start": shift}, table=torch.randn(2, 2 * reach + 1))
    check(make_call(ROWS, KEYS, term, first_row=600), lambda table: table[:, index])


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("size", [17, 32, 65, 150])
def test_wide_heads_over_several_tiles_of_rows(size, pooled):
    """Keys and values are then transposed, and features are summed in runs."""
    check(make_call(200, 150, heads=32, size=size), pooled=pooled)


def test_a_row_with_one_key_gives_its_logit_no_gradient():
    call = make_call(70, 1, size=150)
    _, query_gradient, key_gradient, _ = run(call, torch.randn_like(call.query))
    assert not query_gradient.any() and not key_gradient.any()


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("rise_per_tile", [1, 2.9, 3.1, 100])
def test_logits_that_keep_rising(rise_per_tile, pooled):
    """A row's shift follows its largest logit only in large steps."""
    ramp = (torch.arange(-600, 0) * rise_per_tile / 64).repeat(1, 16, 1, 1)
    check(make_call(260, 600, Dense.term(ramp), heads=16), lambda ramp: ramp, pooled)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("jump", [2, 7, 9, 100, 1e7, 1e30, -1e7, -1e30])
def test_a_late_key_that_stands_out(jump, pooled):
    """After a calm tile, the kernel guesses that the next needs no new shift."""
    call = make_call(256, 320, heads=16)
    call.query[..., 0], call.key[..., 0], call.key[:, :, 200, 0] = 1, 0, jump / call.scale
    result = torch.zeros(1, 16, 8) if pooled else forward(call).output
    if pooled:
        cpu.forward(call, None, result)
    exact = (call.scale * call.query.double() @ call.key.double().mT).softmax(-1) @ call.value.double()
    expected = exact.sum(2) if pooled else exact
    assert (result - expected).abs().max() <= 2e-6 * expected.abs().max()


@pytest.mark.parametrize(
    ("batch", "heads", "rows", "keys", "causal"),
    [(32, 3, 70, 90, False), (32, 11, 65, 65, True), (1, 2, 1100, 8300, False), (8, 4, 600, 600, True)],
)
def test_heads_that_share_tiles_give_what_each_gives_alone(batch, heads, rows, keys, causal):
    """With enough blocks, heads take each in turn, and only the first computes its distances."""
    query, key, value = (torch.randn(batch, heads, n, 4) for n in (rows, keys, keys))
    points, key_points, weight = torch.rand(batch, rows, 3), torch.rand(batch, keys, 3), -torch.rand(heads)
    leaves = [x.requires_grad_() for x in (query, key, value, points, key_points, weight)]
    upstream = torch.randn_like(query)

    def gaussian(own):
        return lambda score, b, h, i, j: (
            score + own[h] * (-(points[b, i] - key_points[b, j]).square().sum()).exp()
        )

    for options in (
        lambda own: {"bias": rpe.Distance(points, own, key_points=key_points)},
        lambda own: {"bias": rpe.Within(points, 1.1, key_points=key_points), "score_mod": gaussian(own)},
        lambda own: {
            "bias": rpe.Radial(points, own[:, None] * torch.arange(5).cos(), 1, key_points=key_points)
        },
        lambda own: {"bias": rpe.Within(points, 1.8, key_points=key_points, smooth=True)},
    ):
        together = sizegen.attention(query, key, value, is_causal=causal, **options(weight))
        parts = zip(*(x.split(1, 1) for x in (query, key, value)), weight.split(1), strict=True)
        alone = torch.cat([sizegen.attention(*own, is_causal=causal, **options(w)) for *own, w in parts], 1)
        results = (
            [x, *torch.autograd.grad(x, leaves, upstream, materialize_grads=True)] for x in (together, alone)
        )
        for result, expected in zip(*results, strict=True):
            assert (result - expected).abs().max() <= 2e-5 * expected.abs().max()


@pytest.mark.parametrize("pooled", [False, True])
def test_sums_stay_accurate_over_many_keys(pooled):
    call = make_call(20, 200_000, heads=1)
    check(call._replace(value=call.value + 1), pooled=pooled)


@pytest.mark.parametrize("size", [4, 16])
def test_sums_stay_accurate_over_many_rows(size):
    check(make_call(200_000, 20, heads=1, size=size), pooled=True)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"causal": True},
        {"dropout": 0.3, "seed": torch.tensor([5])},
        {"segments": torch.tensor([0, 1, 1, 70, 293])},
        {"log_mass": torch.linspace(-1, 1, 293).relu().log()[None]},
    ],
    ids=["plain", "causal", "dropout", "segments", "masses"],
)
def test_pooling_without_row_outputs_equals_pooling_them(fields):
    """With enough rows and features, and no `rows` to fill, the forward pass takes another route."""
    mask = torch.randn(1, 1, 293, 293) + torch.arange(293) / 10
    mask[..., 7, :], mask[..., 8, :], mask[..., 9, :200] = -torch.inf, torch.finfo().min, -torch.inf
    row_weight = torch.randn(1, 293).clamp(0, 1)
    row_weight[0, 7:10] = 1
    call = make_call(293, 293, Dense.term(mask), heads=16, size=19, row_weight=row_weight, **fields)
    bounds = fields.get("segments", torch.tensor([0, 293]))
    pooled = torch.zeros(len(bounds) - 1, 16, 19)
    cpu.forward(call, None, pooled)
    weighted = forward(call).output[0].double() * row_weight.T
    expected = torch.stack([part.sum(1) for part in weighted.split(bounds.diff().tolist(), 1)])
    assert (pooled - expected).abs().max() <= 4 * torch.finfo().eps * expected.abs().max()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_read_exactly_and_rounded_to_nearest_even(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    if dtype == torch.bfloat16:  # its range is float32's, where the kernels flush denormals and sums overflow
        every = every[~((every.abs() < 1e-30) | (every.abs() > 1e38))]
    pairs = torch.stack([every[:-1], every[1:]])
    value = torch.cat([pairs, every.expand(2, -1)], 1)[None, None]
    zeros = torch.zeros(1, 1, 2, 1, dtype=dtype)
    output = forward(make_call(2, 2, query=zeros, key=zeros, value=value)).output[0, 0, 0]
    torch.testing.assert_close(output, value[0, 0].float().mean(0).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_exponential_is_within_a_few_units_in_the_last_place():
    logits = torch.linspace(-20, 0, 100_001)
    mask = torch.stack([torch.zeros_like(logits), logits], 1)[None, None]
    value = torch.eye(2)[None, None]
    call = make_call(len(logits), 2, Dense.term(mask), heads=1, scale=0.0, value=value)
    weights = forward(call).output[0, 0].double()
    assert (weights[:, 1] / weights[:, 0] / logits.double().exp() - 1).abs().max() < 4 * torch.finfo().eps


@pytest.mark.parametrize("key", [0, 70, KEYS - 1])
@pytest.mark.parametrize("others", [0, -torch.inf])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_undefined_logit_spoils_its_own_row_only(key, others, bad):
    mask = torch.full((1, 1, 20, KEYS), float(others))
    mask[0, 0, 3, key] = bad
    spoiled = forward(make_call(20, KEYS, Dense.term(mask))).output.isnan()
    assert torch.equal(spoiled, (torch.arange(20) == 3)[:, None].expand_as(spoiled))


def test_radial_table_may_end_in_minus_infinity():
    points = torch.arange(40.0).view(1, 1, -1, 1) / 2
    table = torch.tensor([[0, 0, -torch.inf]])
    call = make_call(
        40, 40, term_of("radial", {"cutoff": 2.0}, table=table, points=points, key_points=points)
    )
    banded = Dense.term((points - points.mT).abs() <= 1)
    upstream = torch.randn_like(call.query)
    results = run(call, upstream)
    assert all(map(torch.equal, results, run(call._replace(terms=(banded,)), upstream)))
    assert all(result.isfinite().all() for result in results)


def busy_call():
    points = torch.rand(1, 1, 1300, 3)
    terms = [
        term_of("distance", weight=torch.randn(1, 1), points=points, key_points=points),
        term_of("offset", {"query_start": 0}, table=torch.randn(2, 41)),
        Dense.term(torch.randn(1, 1, 1, 1300)),
    ]
    call = make_call(1300, 1300, *terms, causal=True, dropout=0.2, seed=torch.tensor([7]))
    return call._replace(key=call.key[:, :1], value=call.value[:, :1])


@pytest.mark.parametrize("upstream_shape", [(1, 2, 8), (1, 2, 1300, 8)], ids=["pooled", "rows"])
def test_bits_do_not_depend_on_the_threads(upstream_shape):
    call, upstream = busy_call(), torch.randn(upstream_shape)
    expected, threads = run(call, upstream), torch.get_num_threads()
    try:
        for count in (1, 3, 8):
            torch.set_num_threads(count)
            assert all(map(torch.equal, run(call, upstream), expected))
    finally:
        torch.set_num_threads(threads)
    with ThreadPoolExecutor(2) as callers:
        for results in callers.map(run, [call] * 2, [upstream] * 2):
            assert all(map(torch.equal, results, expected))


def test_dropout_mask_is_independent_and_the_same_in_any_block():
    def kept(first_row, rows, seed=1):
        call = make_call(rows, 256, scale=0.0, value=torch.eye(256).expand(1, 2, -1, -1), first_row=first_row)
        return forward(call._replace(dropout=0.25, seed=torch.tensor([seed]))).output[0] > 0

    mask = kept(0, 1000)
    assert torch.equal(kept(333, 100), mask[:, 333:433])
    # Standardised, each of these sums is close to normal if the pairs are independent.
    x, other_seed = ((m.double() - 0.75) / (0.75 * 0.25) ** 0.5 for m in (mask, kept(0, 1000, seed=2)))
    across, down = x[..., 1:] * x[..., :-1], x[:, 1:] * x[:, :-1]
    for products in (x, x[0] * x[1], x * other_seed, across, down, across[:, 1:] * across[:, :-1]):
        assert abs(products.sum()) < 5 * products.numel() ** 0.5
    assert (x[0] @ x[0].T).triu(1).abs().max() < 7 * 256**0.5
    assert (x[0].T @ x[0]).triu(1).abs().max() < 7 * 1000**0.5


def test_denormals_work_again_after_a_call():
    run(busy_call(), torch.randn(1, 2, 8))
    assert (torch.full((1 << 20,), 1e-38) / 100 > 0).all()
