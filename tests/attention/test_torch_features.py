"""The op under autocast, checkpointing, inference mode, threads, `torch.func` and `opcheck`."""

import functools
from concurrent.futures import ThreadPoolExecutor

import dense_oracle as oracle
import pytest
import torch
from op_scenes import Scene, assert_near, attend
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import sizegen
from sizegen import rpe
from sizegen._attention import blocks

FEW = ["distance", "shortest_path"]  # on a GPU, each other choice is another kernel to compile


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pool", [None, "mean"])
def test_autocast_rounds_only_the_features(backend, dtype, pool):
    scene = Scene(43, segments=3, weighted=True, pool=pool)
    features, *rest = scene.arguments
    with torch.autocast("cpu", dtype):
        output = attend(*scene.arguments, **scene.options, backend=backend)
    assert torch.equal(
        output, attend([x.to(dtype) for x in features], *rest, **scene.options, backend=backend)
    )
    scene.check(output)


def test_autocast_takes_mixed_features_and_leaves_float64(device):
    scene = Scene(43, device, FEW)
    (q, k, v), *rest = scene.arguments
    with torch.autocast(device, torch.float16):
        output = attend([q, k.half(), v], *rest)
        assert attend([x.double() for x in (q, k, v)], *rest).dtype == torch.float64
    assert output.dtype == torch.float16
    scene.check(output)


@pytest.mark.usefixtures("no_cache")
def test_autocast_does_not_reach_the_walks_of_a_dense_graph():
    graph = sizegen.Graph((torch.rand(600, 600) < 0.5).nonzero().T, 600)
    weight = torch.full((1, 1), 300.0, requires_grad=True)
    features = oracle.features((), 1, 600, 600, dtype=torch.bfloat16)

    def train():
        output = sizegen.attention(*features, bias=rpe.RandomWalk(graph, weight))
        return output, *torch.autograd.grad(output.float().square().sum(), weight)

    with torch.autocast("cpu"):
        results = train()
    assert all(map(torch.equal, results, train()))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_users_encoding_runs_under_the_callers_autocast(backend):
    class Learned(rpe.Bias):
        def block(self, rows, cols):
            return layer(hidden[rows, None] - hidden[cols]).movedim(-1, 0)

    layer, features = torch.nn.Linear(4, 2), oracle.features((), 2, 43, 43, dtype=torch.bfloat16)
    hidden = torch.randn(43, 4, dtype=torch.bfloat16)  # as an earlier layer would leave it
    with torch.autocast("cpu"):
        output = sizegen.attention(*features, bias=Learned(), backend=backend)
        dense = Learned().block(slice(None), slice(None))
    expected = scaled_dot_product_attention(*(x.double() for x in (*features, dense)))
    assert_near(output, expected, torch.bfloat16)


def test_block_of_a_built_in_encoding_ignores_autocast():
    left, right = torch.randn(2, 9, 4).unbind()
    with torch.autocast("cpu"):
        block = rpe.LowRank(left, right).block(slice(0, 9), slice(0, 9))
    assert torch.equal(block, left @ right.T)


SAVE_EVERYTHING = functools.partial(
    create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": SAVE_EVERYTHING},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_checkpointing_repeats_the_dropout_mask(device, panels_made, settings):
    scene = Scene(43, device, FEW, segments=4, weighted=True, pool="mean")
    features, *rest = scene.arguments

    def layer(*features):
        return attend(features, *rest, **scene.options, dropout_p=0.3)

    results = []
    for run in (layer, functools.partial(checkpoint, layer, **settings)):
        torch.manual_seed(1)
        output = run(*features)
        output.square().sum().backward()
        results.append([output, *(leaf.grad for leaf in scene.leaves)])
        for leaf in scene.leaves:
            leaf.grad = None
    for checkpointed, expected in zip(*results[::-1], strict=True):
        assert_near(checkpointed, expected)
    assert len(panels_made) == 1


@pytest.mark.parametrize("pool", [None, "mean"])
def test_inference_mode(pool):
    trained = Scene(43, segments=3, weighted=True, pool=pool)
    with torch.inference_mode():
        made_inside = Scene(43, segments=3, weighted=True, pool=pool)
        for scene in (trained, made_inside):
            scene.check(attend(*scene.arguments, **scene.options))
    trained.check(attend(*trained.arguments, **trained.options))


def test_changing_a_saved_tensor_is_an_error():
    scene = Scene(43, names=["offset"])
    output = attend(*scene.arguments)
    with torch.no_grad():
        scene.leaves[-1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("changed", ["query", "mask", "table", "row_phase"])
def test_changing_a_tensor_that_row_blocks_read_again_is_an_error(monkeypatch, backend, changed):
    monkeypatch.setitem(blocks.PAIRS, "cpu", 1)
    query, key, value = oracle.features((), 1, 150, 150)
    mask, table, own = torch.randn(150), torch.randn(1, 5), oracle.custom(1, 150, 150).tensors
    bias = rpe.Offset(table) + oracle.Wave(**own)
    output = sizegen.attention(query, key, value.requires_grad_(), mask, bias=bias, backend=backend)
    {"query": query, "mask": mask, "table": table, **own}[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace():
    first, second = ((*oracle.features((), 2, 5, 5), torch.rand(5, 2), torch.randn(2)) for _ in range(2))
    assert_near(torch.jit.trace(lambda *x: ours(*x), first)(*second), dense(*second))


def test_lazy_zeros_and_negations():
    q, *rest = *oracle.features((), 2, 5, 5), torch.rand(5, 2), torch.randn(2)
    assert_near(ours(torch._neg_view(q), *rest), dense(-q, *rest))
    (gradient,) = torch.autograd.grad(ours(q.requires_grad_(), *rest).sgn().sum(), q)
    assert not gradient.any()


@pytest.mark.usefixtures("small_blocks")
def test_fake_tensors_in_row_blocks():
    with torch._subclasses.FakeTensorMode():
        q, k, v = oracle.features((), 1, 150, 150)
        bias = oracle.Wave(**oracle.custom(1, 150, 150).tensors)
        (gradient,) = torch.autograd.grad(sizegen.attention(q.requires_grad_(), k, v, bias=bias).sum(), q)
    assert gradient.shape == q.shape


def test_autocast_does_not_reach_an_encoding_without_a_kernel(monkeypatch):
    monkeypatch.setattr("sizegen._attention.cpu.most_columns", lambda name: 0)
    tensors, bias = oracle.features((), 2, 9, 9, dtype=torch.bfloat16), rpe.LowRank(*torch.randn(2, 9, 70))
    with torch.autocast("cpu"):
        output = sizegen.attention(*tensors, bias=bias)
    assert torch.equal(output, sizegen.attention(*tensors, bias=bias))


def test_meta_tensors_give_shapes():
    q, points, weight = (torch.empty(shape, device="meta") for shape in [(3, 2, 43, 16), (43, 3), (2,)])
    assert sizegen.attention(q, q, q).shape == q.shape
    assert sizegen.attention(q, q, q, bias=rpe.Distance(points, weight), pool="mean").shape == (3, 2, 16)


def test_threads_share_graphs_and_a_cache_that_keeps_evicting():
    scenes = [Scene(100 + index, segments=3 * (index % 2), weighted=True) for index in range(4)]

    def train(scene):
        output = attend(*scene.arguments, **scene.options)
        return output, *torch.autograd.grad(output.square().sum(), scene.leaves)

    budget = sizegen.set_cache_budget(150_000)
    try:
        expected = [train(scene) for scene in scenes]
        with ThreadPoolExecutor(6) as threads:
            results = list(threads.map(train, scenes * 10))
    finally:
        sizegen.set_cache_budget(budget)
    for ours, theirs in zip(results, expected * 10, strict=True):
        assert all(map(torch.equal, ours, theirs))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "sizegen":
            self.calls[op] = arguments
        return op(*arguments, **keywords or {})


def opcheck_every_op(scene, **options):
    with Recorder() as recorder:
        attend(*scene.arguments, **scene.options, **options).sum().backward()

    def fresh(argument, differentiable):
        if isinstance(argument, (list, tuple)):
            return [fresh(entry, differentiable) for entry in argument]
        if not torch.is_tensor(argument):
            return argument
        return argument.detach().requires_grad_(differentiable and argument.requires_grad)

    for op, arguments in recorder.calls.items():
        results = torch.library.opcheck(op, tuple(fresh(arguments, op is torch.ops.sizegen.attend.default)))
        assert set(results.values()) == {"SUCCESS"}
    return {op.name().removeprefix("sizegen::") for op in recorder.calls}


def test_opcheck_of_a_ragged_pooled_call(device):
    scene = Scene(43, device, FEW, segments=4, weighted=True, pool="mean")
    assert opcheck_every_op(scene, dropout_p=0.3) == {"attend", "attend_backward", "segments", "masses"}


def test_opcheck_of_every_encoding():
    assert opcheck_every_op(Scene(43), is_causal=True) == {"attend", "attend_backward"}
    assert opcheck_every_op(Scene(43), backend="reference") == {"hop_rows", "walk_rows"}


def ours(q, k, v, points, weight, pool=None, backend="auto"):
    return sizegen.attention(q, k, v, bias=rpe.Distance(points, weight), pool=pool, backend=backend)


def dense(q, k, v, points, weight, pool=None):
    output = (q @ k.mT / 4 + weight[:, None, None] * oracle.pair_distances(points, points)).softmax(-1) @ v
    return output.mean(-2) if pool else output


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("transform", ["vmap", "vmap-grad", "grad-vmap", "jacrev"])
def test_torch_func(pool, transform):
    q, k, v = oracle.features((3,), 2, 5, 5)
    points, weight = torch.rand(5, 3, 2), torch.randn(2)
    dims = (0, 0, None, 1, None)

    def apply(function):
        function = functools.partial(function, pool=pool)
        if transform == "jacrev":
            return torch.func.jacrev(function, (0, 4))(q[0], k[0], v[0], points[:, 0], weight)
        if transform == "vmap":
            return [torch.vmap(function, dims)(q, k, v[0], points, weight)]
        if transform == "vmap-grad":
            per_sample = torch.func.grad(lambda *x: function(*x).square().sum(), (0, 2, 4))
            return torch.vmap(per_sample, dims)(q, k, v[0], points, weight)
        total = torch.func.grad(lambda *x: torch.vmap(function, dims)(*x).square().sum(), (0, 2, 4))
        return total(q, k, v[0], points, weight)

    for result, expected in zip(apply(ours), apply(dense), strict=True):
        assert_near(result, expected)


def test_torch_func_on_a_ragged_batch_of_graphs():
    scene = Scene(43, segments=3, weighted=True, pool="mean")
    features, tensors, graphs = scene.arguments

    def loss(features, tensors):
        return attend(features, tensors, graphs, **scene.options).square().sum()

    of_features, of_tensors = torch.func.grad(loss, (0, 1))(features, tensors)
    gradients = [*of_features, *(x for own in of_tensors.values() for x in own.values())]
    expected = torch.autograd.grad(scene.expected().square().sum(), scene.leaves)
    for pair in zip(gradients, expected, strict=True):
        assert_near(*pair)


def dual_tangent(function):
    def run(q):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(q, torch.ones_like(q)))).tangent

    return run


FORWARD_MODE = {
    "dual": dual_tangent,
    "jacfwd": torch.func.jacfwd,
    "hessian": torch.func.hessian,
    "jacfwd-vmap": lambda function: torch.func.jacfwd(lambda q: torch.vmap(function)(q[None])),
}
REVERSE_MODE_TWICE = {
    "jacrev-grad": lambda function: torch.func.jacrev(torch.func.grad(function)),
    "functional-hessian": lambda function: functools.partial(torch.autograd.functional.hessian, function),
    "functional-jvp": lambda function: (
        lambda q: torch.autograd.functional.jvp(function, q, torch.ones_like(q))[1]
    ),
}


@pytest.mark.parametrize("name", FORWARD_MODE | REVERSE_MODE_TWICE)
def test_other_derivatives_are_right_or_refused(name):
    derivative = (FORWARD_MODE | REVERSE_MODE_TWICE)[name]
    q, *rest = *oracle.features((), 1, 3, 3), torch.rand(3, 2), torch.randn(1)
    expected = derivative(lambda q: dense(q, *rest).sum())(q)
    if name in FORWARD_MODE:
        with pytest.raises(RuntimeError, match="derivative; pass backend='reference'"):
            derivative(lambda q: ours(q, *rest).sum())(q)
    else:
        assert_near(derivative(lambda q: ours(q, *rest).sum())(q), expected)
    result = derivative(lambda q: ours(q, *rest, backend="reference").sum())(q)
    assert_near(result, expected)
