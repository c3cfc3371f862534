"""Every call that torch's `scaled_dot_product_attention` (SDPA) accepts gives its result."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_scenes import assert_near, ops_run
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import sizegen
from sizegen._attention import handover

DTYPES = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "contiguous", "heads inside", "reversed", "gaps", "one row repeated"]


def laid_out(shape, layout, dtype):
    if layout == "one row repeated" and len(shape) >= 2:
        return torch.randn(*shape[:-2], 1, shape[-1]).to(dtype).expand(shape)
    if layout == "gaps" and len(shape) >= 1:
        return torch.randn([2 * size + 1 for size in shape]).to(dtype)[(slice(1, None, 2),) * len(shape)]
    order = list(range(len(shape)))
    if layout == "heads inside" and len(shape) >= 3:
        order[-3:-1] = order[-2], order[-3]
    if layout == "reversed":
        order.reverse()
    return torch.randn([shape[axis] for axis in order]).to(dtype).permute(order)


@st.composite
def calls(draw):
    """Tensors and options that SDPA accepts."""

    def pick(*choices):
        return draw(st.sampled_from(choices))

    def broadcastable(shape):
        return tuple(pick(size, size, 1) for size in shape)[draw(st.integers(0, len(shape))) :]

    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype = pick(*DTYPES)
    rows, cols = (pick(5, 1, 2, 17, 43, 64, 65, 130, 0) for _ in range(2))
    size = pick(16, 1, 5, 31, 64, 96)
    value_size = pick(size, size, size, 3)
    leading = [pick(2, 1, 3, 2, 1, 3, 0), pick(2, 1, 3), pick(4, 1, 6)][pick(1, 1, 1, 0, 2, 3) :]
    shapes = [tuple(leading)] * 3
    options = {"scale": pick(None, None, 0.3, -0.5, 0.0)}
    sharing = pick("none", "none", "broadcast", "groups") if leading else "none"
    if sharing == "groups":
        options["enable_gqa"] = True
        groups = [count for count in (1, 2, 3) if leading[-1] % count == 0]
        key_heads = pick(*groups)
        shapes[1:] = [(*leading[:-1], heads) for heads in (key_heads, pick(key_heads, key_heads, *groups))]
    if sharing == "broadcast":
        shapes = [broadcastable(leading) for _ in shapes]
    ends = [(rows, size), (cols, size), (cols, value_size)]
    shared_layout = pick(None, *LAYOUTS)
    tensors = [
        laid_out(a + b, shared_layout or pick(*LAYOUTS), dtype) for a, b in zip(shapes, ends, strict=True)
    ]

    masking = pick("none", "causal", "bool", "float", "float32")
    options["is_causal"] = masking == "causal"
    if masking not in ("none", "causal"):
        of_logits = shapes[0] if sharing == "groups" else torch.broadcast_shapes(*shapes[:2])
        shape = (*broadcastable(of_logits), pick(rows, 1), pick(cols, cols, 1))
        mask = laid_out(shape, pick(*LAYOUTS), torch.float32 if masking == "float32" else dtype)
        if masking == "bool":
            mask = mask > pick(-0.5, 1.5)
        elif pick(False, True):
            mask = mask.masked_fill(mask > 0, -math.inf)
        tensors.append(mask)
    trains = pick(True, True, False)
    return [
        x.requires_grad_(trains and x.is_floating_point() and pick(True, True, False)) for x in tensors
    ], options


def with_gradients(output, tensors):
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    if not output.requires_grad:
        return [output, *map(torch.zeros_like, leaves)]
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return [output, *torch.autograd.grad(output, leaves, upstream.to(output), materialize_grads=True)]


def exact_sdpa(*tensors, **options):
    """In float64, by the math back end, without its shortcut for empty inputs, which does not broadcast."""
    tensors = [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
    return torch.ops.aten._scaled_dot_product_attention_math(
        *tensors[:3], *map(additive, tensors[3:]), **options
    )[0]


def additive(mask):
    return torch.where(mask, 0, -math.inf).double() if mask.dtype == torch.bool else mask


class NoStoredWeights(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        assert "softmax" not in op.name(), "the call stored all its attention weights"
        return op(*arguments, **keywords or {})


@pytest.mark.parametrize("backend", ["auto", "cpu", "reference"])
@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(call=calls())
def test_any_call(backend, call):
    tensors, options = call
    dtype = tensors[0].dtype
    if dtype == torch.float64 and backend == "cpu":
        backend = "auto"
    if dtype == torch.float64 or backend == "reference":
        output = sizegen.attention(*tensors, **options, backend=backend)
    else:
        with NoStoredWeights():
            output = sizegen.attention(*tensors, **options, backend=backend)
    assert output.dtype == dtype

    exact = with_gradients(exact_sdpa(*tensors, **options), tensors)
    torchs = exact
    if output.numel() and tensors[1].numel():
        torchs = with_gradients(scaled_dot_product_attention(*tensors, **options), tensors)
    # A gradient can cancel to zero, yet it inherits the rounding of sums as large as the others.
    magnitude = max(float(x.detach().abs().max()) if x.numel() else 0 for x in (*exact, torch.ones(1)))
    for ours, expected, theirs in zip(with_gradients(output, tensors), exact, torchs, strict=True):
        assert ours.shape == expected.shape
        if ours.numel():
            their_error = (theirs - expected).nan_to_num(0, 0, 0).abs().max()
            rounding = max(torch.finfo(x.dtype).eps for x in (ours, output)) * magnitude
            steps = 4 if dtype.itemsize == 2 else 32  # half precision rounds only results, not every sum
            assert (ours - expected).abs().max() <= 4 * their_error + steps * rounding


def half_on_gpu(device):
    return torch.float32 if device == "cpu" else torch.float16


def test_one_query_against_many_keys_goes_to_torchs_flash_kernel(device):
    q, k, v = (torch.randn(1, 8, rows, 64).to(device, half_on_gpu(device)) for rows in (1, 4096, 4096))
    with ops_run() as names:
        output = sizegen.attention(q, k, v)
    assert any("flash" in name or "cudnn" in name for name in names)
    assert "sizegen::attend" not in names
    assert_near(output, exact_sdpa(q, k, v), q.dtype)


@pytest.mark.parametrize(
    "reason", ["named back end", "flash is off", "dropout", "trainable mask", "wide mask"]
)
def test_calls_that_stay_with_the_kernels(reason):
    q, k, v = torch.randn(3, 1, 2, 43, 4).unbind()
    options = {
        "named back end": {"backend": "cpu"},
        "dropout": {"dropout_p": 0.5},
        "trainable mask": {"attn_mask": torch.zeros(43, 43, requires_grad=True)},
        "wide mask": {"attn_mask": torch.ones(43, 43, dtype=torch.bool)},
    }.get(reason, {})
    allowed = [SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (reason != "flash is off")
    with sdpa_kernel(allowed), ops_run() as names:
        sizegen.attention(q, k, v, **options)
    assert "sizegen::attend" in names


def test_gpu_conditions_trace_and_refuse_what_flash_cannot_take(monkeypatch):
    """The conditions read only shapes and strides, so CPU tensors stand in here."""
    monkeypatch.setattr(handover, "_ask_gpu", lambda device, dtype: dtype == torch.float16)

    def suits(query, key=None, causal=False):
        key = query if key is None else key
        return handover._suits_cuda(query, key, key, 0.0, causal)

    x = torch.zeros(3, 2, 43, 272, dtype=torch.float16)
    assert suits(x[..., :64], causal=True)
    assert not suits(x[..., :64].float())
    assert not suits(x[..., :256])
    assert not suits(x[..., 1:65])
    assert not suits(x[..., :5].contiguous())
    assert not suits(x[..., :1, :64], x[..., :64], causal=True)
    assert not suits(x[:1, ..., :64].expand(40_000, -1, -1, -1))
    traced = torch.compile(lambda x: x + 1 if suits(x) else x, fullgraph=True, dynamic=True, backend="eager")
    assert traced(x[..., :64].contiguous()).all()


def small_features():
    return [torch.randn(2, 2, 5, 16, requires_grad=True) for _ in range(3)]


@pytest.mark.parametrize("shape", [(2, 1, 1, 5), (2, 1, 5, 5)], ids=str)
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_auto_gives_zeros_for_a_hidden_row(shape, kind):
    tensors, visible = small_features(), torch.ones(shape, dtype=torch.bool)
    visible[0] = False
    mask = visible if kind == "bool" else additive(visible).float()
    with torch.no_grad():
        inferred = sizegen.attention(*tensors, mask)
    for result in (inferred, *with_gradients(sizegen.attention(*tensors, mask), tensors)):
        assert not result[0].any()
        assert result[1].isfinite().all()


def test_auto_is_right_on_a_row_of_finfo_min():
    tensors, mask = small_features(), torch.zeros(5, 5)
    mask[2] = torch.finfo(torch.float32).min
    expected = with_gradients(exact_sdpa(*tensors, mask), tensors)
    for ours, theirs in zip(
        with_gradients(sizegen.attention(*tensors, mask), tensors), expected, strict=True
    ):
        assert_near(ours, theirs)
    with torch.no_grad():
        assert_near(sizegen.attention(*tensors, mask), expected[0])


def test_auto_intersects_a_mask_with_causality():
    tensors, mask = small_features(), torch.tensor([[False, True, False, True, True]])
    expected = exact_sdpa(*tensors, mask & torch.ones(5, 5, dtype=torch.bool).tril())
    assert_near(sizegen.attention(*tensors, mask, is_causal=True), expected)


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize("rows", [3, 9])
def test_torchs_causal_bias_objects(make, rows):
    q, k, v = (torch.randn(2, 2, length, 16) for length in (rows, 9, 9))
    mask = make(rows, 9)
    assert_near(sizegen.attention(q, k, v, mask), scaled_dot_product_attention(q, k, v, mask))
    with pytest.raises(ValueError, match="attn_mask is for 4 queries"):
        sizegen.attention(q, k, v, make(4, 9))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_dropout_has_sdpas_mean_and_variance(backend):
    draws = 20_000
    tensors = [x.expand(draws, -1, -1, -1) for x in torch.randn(3, 1, 1, 6, 4)]
    ours = sizegen.attention(*tensors, dropout_p=0.3, backend=backend)
    theirs = scaled_dot_product_attention(*tensors, dropout_p=0.3)
    for power in (1, 2):
        standard_error = (2 * (theirs**power).var(0) / draws).sqrt()
        assert (((ours**power).mean(0) - (theirs**power).mean(0)).abs() < 5 * standard_error).all()
