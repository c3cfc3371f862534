"""The op inside `torch.compile` and `torch.export`."""

import functools
import types

import dense_oracle as oracle
import pytest
import torch
from op_scenes import Scene, assert_near, attend, ops_run
from torch.nn.functional import scaled_dot_product_attention

import sizegen
from sizegen import rpe
from sizegen._attention import blocks

# None equals another size of a scene, which the compiler would take for the same number.
LENGTHS = range(41, 141, 5)
ON_CPU = types.SimpleNamespace(device="cpu", simulated=False)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compile_whole(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def check_without_recompiling(compiled, scenes):
    for index, scene in enumerate(scenes):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            scene.check(compiled(*scene.arguments, **scene.options))


def assert_fused(compiled, scene):
    with ops_run() as names:
        compiled(*scene.arguments, **scene.options).sum().backward()
    assert {"sizegen::attend", "sizegen::attend_backward"} <= names
    assert not [name for name in names if "softmax" in name or "bmm" in name]


@pytest.mark.parametrize(("ragged", "pool"), [(False, None), (True, "mean")])
def test_sum_of_every_encoding_at_twenty_lengths(ragged, pool):
    compiled = compile_whole(attend)
    scenes = [
        Scene(length, segments=ragged * (23 + index % 4), weighted=ragged, pool=pool)
        for index, length in enumerate(LENGTHS)
    ]
    check_without_recompiling(compiled, scenes)
    assert_fused(compiled, scenes[-1])


def test_inductor(device, panels_made):
    compiled = compile_whole(attend, "inductor")
    names = ["distance", "shortest_path"]
    scenes = [
        Scene(length, device, names, segments=4, weighted=True, pool="mean") for length in (43, 75, 107)
    ]
    check_without_recompiling(compiled, scenes * 2)
    assert len(panels_made) == len(scenes)


def test_reference_at_several_lengths():
    def reference(*arguments, **options):
        return attend(*arguments, **options, backend="reference")

    check_without_recompiling(
        compile_whole(reference, "eager"), [Scene(length, weighted=True) for length in LENGTHS[:3]]
    )


def test_plain_calls_at_twenty_lengths(device):
    compiled = compile_whole(sizegen.attention)
    dtype = torch.float32 if device == "cpu" else torch.float16
    for index, length in enumerate(range(41, 1241, 60)):
        features = [x.to(device) for x in oracle.features((3,), 2, length, length, dtype=dtype)]
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            output = compiled(*features, is_causal=True)
        assert_near(
            output, scaled_dot_product_attention(*(x.double() for x in features), is_causal=True), dtype
        )
    with ops_run() as names:
        compiled(*features, is_causal=True)
    assert not [name for name in names if "softmax" in name]


def test_masks_grouped_heads_and_broadcast_batches():
    def masked(q, k, v, mask):
        return sizegen.attention(q, k, v, mask, scale=0.3, enable_gqa=True)

    compiled = compile_whole(masked)
    for index, length in enumerate(LENGTHS[:3]):
        shapes = [(3, 4, length, 16), (2, length + 7, 16), (1, 2, length + 7, 8), (3, 1, length, length + 7)]
        tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            output = compiled(*tensors)
        expected = scaled_dot_product_attention(*(x.double() for x in tensors), scale=0.3, enable_gqa=True)
        results = ((x, *torch.autograd.grad(x.square().sum(), tensors)) for x in (output, expected))
        for ours, theirs in zip(*results, strict=True):
            assert_near(ours, theirs)


def test_decoding_does_not_recompile_for_each_position():
    def step(q, k, v, table, position):
        return sizegen.attention(q, k, v, bias=rpe.Offset(table, query_start=position))

    compiled = compile_whole(step)
    for index, position in enumerate(range(40, 60)):
        q, k, v = oracle.features((), 2, 1, position + 1)
        encoding = oracle.offset(2, 1, position + 1, start=position)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            output = compiled(q, k, v, encoding.tensors["table"], position)
        assert_near(output, scaled_dot_product_attention(q, k, v, encoding.dense(**encoding.tensors)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_dropout_is_seeded_and_shared_by_both_passes(backend):
    def dropped(q, k, v):
        return sizegen.attention(q, k, v, dropout_p=0.25), sizegen.attention(q, k, v, dropout_p=0.25)

    compiled = compile_whole(dropped, backend)
    q, k = torch.randn(2, 2, 70, 16).unbind()
    identity = torch.eye(70).repeat(2, 1, 1).requires_grad_()  # so the output is the weights themselves
    torch.manual_seed(1)
    shares, twin = compiled(q, k, identity)
    upstream = torch.randn_like(shares)
    assert_near(torch.autograd.grad(shares, identity, upstream)[0], shares.mT @ upstream)
    assert_near(shares, (q @ k.mT / 4).softmax(-1) * (shares > 0) / 0.75)
    assert abs((shares == 0).float().mean() - 0.25) < 0.025
    assert not torch.equal(shares, twin)
    assert not torch.equal(shares, compiled(q, k, identity)[0])
    torch.manual_seed(1)
    assert torch.equal(shares, compiled(q, k, identity)[0])


def test_graph_cache_is_shared_with_eager_calls(panels_made):
    scene = Scene(43, names=["shortest_path", "random_walk"])
    compiled = compile_whole(attend)
    for function in (compiled, compiled, attend):
        scene.check(function(*scene.arguments))
    assert sorted(panels_made) == ["hop_panel", "walk_panel"]


def test_autocast_and_checkpointing_inside(device):
    def layer(*arguments):
        with torch.autocast(device, torch.float16):
            return torch.utils.checkpoint.checkpoint(attend, *arguments, use_reentrant=False)

    scene = Scene(43, device, ["distance", "shortest_path"])
    output = compile_whole(layer)(*scene.arguments)
    assert output.dtype == torch.float16
    scene.check(output)


def test_values_are_still_checked():
    compiled = compile_whole(attend)
    scene = Scene(43, names=["shortest_path"], segments=3, weighted=True)
    for change, message in [
        ({"weights": -torch.ones(43)}, "weights must be finite and not negative"),
        ({"ptr": torch.tensor([0, 9, 5, 43])}, "ptr must not decrease"),
        ({"ptr": torch.arange(44)}, "crosses segments"),
    ]:
        with pytest.raises(ValueError, match=message):
            compiled(*scene.arguments, **scene.options | change)


def check_users_encoding(compiled, ragged=False):
    for index, length in enumerate((70, 150)):
        features = oracle.features((), 2, length, length)
        ptr = torch.tensor([0, 5, 9 + index, length]) if ragged else None
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            oracle.check(ON_CPU, *features, oracle.custom(2, length, length), ptr=ptr, call=compiled)


def test_users_encoding_in_one_block():
    check_users_encoding(compile_whole(sizegen.attention))


@pytest.mark.parametrize(("backend", "ragged"), [("cpu", False), ("cpu", True), ("reference", True)])
def test_users_encoding_in_many_blocks_runs_outside_the_graph(monkeypatch, backend, ragged):
    monkeypatch.setitem(blocks.PAIRS, "cpu", 1)
    function = functools.partial(sizegen.attention, backend=backend)
    check_users_encoding(torch.compile(function, dynamic=True, backend="eager"), ragged)


def test_exported_without_gradients_and_then_trained():
    class Pooled(torch.nn.Module):
        def forward(self, q, k, v, weight, points):
            return sizegen.attention(q, k, v, bias=rpe.Distance(points, weight), pool="mean")

    tokens = torch.export.Dim("tokens")
    example = tuple(x.detach() for x in Scene(43, names=["distance"]).leaves)
    program = torch.export.export(Pooled(), example, dynamic_shapes=[{1: tokens}] * 3 + [None, {0: tokens}])
    scene = Scene(75, names=["distance"], pool="mean")
    scene.check(program.module()(*scene.leaves))
