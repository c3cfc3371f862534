"""How functions combine with the other options, what they may read, and how they fail."""

import math
import warnings

import pytest
import torch
from function_oracle import check, dense, features

import sizegen
from sizegen import rpe
from sizegen._attention import blocks, functions
from sizegen._bias import KINDS

N = 70
FACTOR = 1.0


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(functions, "_warned", set())


def near(x, weight):
    return {
        "score_mod": lambda score, b, h, i, j: 3 * torch.tanh(score / 3) + weight[h] * (x[i] - x[j]).norm(),
        "mask_mod": lambda b, h, i, j: (i + j + b) % 4 > 0,
    }


def points_and_weight(heads=3):
    return {"x": torch.randn(N, 3), "weight": torch.randn(heads)}


def test_masks_biases_and_masses_are_added_to_the_result(target):
    mask, masses, table = torch.randn(N, N), torch.rand(N) + 0.1, torch.randn(3, 9)
    added = mask + masses.log() + rpe.Offset(table).block(slice(0, N), slice(0, N))
    added = added.masked_fill(torch.ones(N, N).triu(1) > 0, -math.inf)
    mask, masses, table = (x.to(target.device) for x in (mask, masses, table))
    options = {"attn_mask": mask, "weights": masses, "bias": rpe.Offset(table), "is_causal": True}
    check(
        target,
        near,
        points_and_weight(),
        (2, 3, N, N),
        lambda **own: near(**own) | {"added": added},
        **options,
    )


def test_a_function_of_the_score_alone_beside_a_users_bias_with_ptr(monkeypatch):
    """Its term has no operand, and must still be there in each run of segments."""

    class Zero(rpe.Bias):
        def block(self, rows, cols):
            return torch.zeros(1, 1)

    monkeypatch.setitem(blocks.PAIRS, "cpu", 1)
    q, k, v = torch.randn(3, 2, N, 8)
    output = sizegen.attention(
        q, k, v, bias=Zero(), ptr=torch.tensor([0, 20, N]), score_mod=lambda s, b, h, i, j: s.tanh()
    )
    for own in (slice(0, 20), slice(20, N)):
        expected = (q[:, own] @ k[:, own].mT / math.sqrt(8)).tanh().softmax(-1) @ v[:, own]
        torch.testing.assert_close(output[:, own], expected)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("key_bounds", [None, [0, 3, 30, 30, N]])
@pytest.mark.filterwarnings("ignore:sizegen runs")
def test_with_ptr_b_is_the_segment(target, key_bounds, fused):
    ptr = torch.tensor([0, 20, 20, 31, N])
    key_ptr = ptr if key_bounds is None else torch.tensor(key_bounds)
    of_rows, of_keys = (torch.repeat_interleave(bounds.diff()) for bounds in (ptr, key_ptr))
    extra = torch.lgamma if not fused else torch.neg

    def make(x, gain, by_key):
        return {
            "score_mod": lambda s, b, h, i, j: (
                s * gain[b, h] + by_key[b, j] * (x[i] - x[j]) + extra(2.0 + (i + j) % 3)
            )
        }

    class Ragged:
        backend, device = target

        def attention(q, k, v, **options):
            return target.attention(q[0], k[0], v[0], **options)[None]

    tensors = {"x": torch.randn(N), "gain": torch.randn(4, 2), "by_key": torch.randn(4, N)}
    oracle = {"segments": of_rows, "added": (of_rows[:, None] == of_keys).float().log()}
    bounds = {
        "ptr": ptr.to(target.device),
        "key_ptr": None if key_bounds is None else key_ptr.to(target.device),
    }
    check(Ragged, make, tensors, (1, 2, N, N), lambda **own: make(**own) | oracle, fused=None, **bounds)


def test_b_counts_the_flattened_batch_and_heads_may_be_grouped(target):
    q, (k, v, _) = features(target, 2, 3, 4, 20)[0], features(target, 2, 3, 2, 20)

    def score_mod(score, b, h, i, j):
        return score * (b + 1) / (h + 2)

    output = target.attention(q, k, v, score_mod=score_mod, enable_gqa=True, pool="mean")
    expected = dense(*[x.flatten(0, 1).cpu().double() for x in (q, k, v)], score_mod).mean(2)
    torch.testing.assert_close(output.flatten(0, 1).cpu(), expected.float())


def test_padding_may_hold_nan(target):
    q, k, v = features(target, 1, 3, N)
    own = {name: x.to(target.device).requires_grad_() for name, x in points_and_weight().items()}
    real = torch.arange(N, device=target.device) < 50
    x = own["x"].where(real[:, None], torch.nan)
    padded = target.attention(q, k, v, weights=real.float(), pool="mean", **near(x * 1, own["weight"]))
    short = target.attention(q[:, :, :50], k[:, :, :50], v[:, :, :50], pool="mean", **near(**own))
    results = [(y, *torch.autograd.grad(y.sum(), list(own.values()))) for y in (padded, short)]
    torch.testing.assert_close(*results)


def test_an_undefined_value_on_a_hidden_pair_or_an_unused_branch_is_harmless(target):
    def make(x, weight):
        def score_mod(score, b, h, i, j):
            apart = x[i] - x[j]
            return (
                score
                + weight[h] * torch.log(i - j + 1.0)
                + torch.where(apart > 0, (apart + 0.5).sqrt(), apart)
            )

        return {"score_mod": score_mod, "mask_mod": lambda b, h, i, j: i >= j}

    def oracle(x, weight):
        def score_mod(score, b, h, i, j):
            apart = x[i] - x[j]
            return (
                score
                + weight[h] * torch.log((i - j).abs() + 1.0)
                + torch.where(apart > 0, (apart.abs() + 0.5).sqrt(), apart)
            )

        return make(x, weight) | {"score_mod": score_mod}

    check(target, make, {"x": torch.randn(N), "weight": torch.randn(2)}, (1, 2, N, N), oracle)


def test_a_root_of_zero_has_the_gradient_of_a_norm(target):
    def make(x, weight):
        return {"score_mod": lambda score, b, h, i, j: score + weight[h] * ((x[i] - x[j]) ** 2).sum().sqrt()}

    def oracle(x, weight):
        return {"score_mod": lambda score, b, h, i, j: score + weight[h] * (x[i] - x[j]).norm()}

    check(target, make, points_and_weight(), (1, 3, N, N), oracle)


def test_wide_coordinates_are_subtracted_before_they_are_rounded(target):
    x, times = torch.rand(N, dtype=torch.float64), torch.randint(1000, (N,))
    q, k, v = features(target, 1, 2, N)

    def attend(x, times):
        x, times = x.to(target.device), times.to(target.device)
        return target.attention(
            q, k, v, score_mod=lambda s, b, h, i, j: s - 8 * (x[i] - x[j]).abs() + (times[i] - times[j]) / 300
        )

    torch.testing.assert_close(attend(x + 5203000, times + 1_700_000_000_000_000_000), attend(x, times))


def test_half_precision_and_autocast_leave_the_function_in_float32(target):
    x = torch.tensor([0, 256, 1, 258.0], device=target.device)
    zeros, v = torch.zeros(4, 16, device=target.device), torch.eye(4, 16, device=target.device)
    mix = torch.ones(1, 1, device=target.device)

    def score_mod(score, b, h, i, j):
        return score - ((x.bfloat16()[i] - x.bfloat16()[j]).abs() - (x[1, None] @ mix)[0].detach() - 1).abs()

    with torch.autocast(target.device, torch.bfloat16):
        output = target.attention(zeros, zeros, v, score_mod=score_mod)
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(output[2, :4], torch.tensor([-256, -2, -257, 0.0]).softmax(0).to(output))


def test_dropout_and_lse(target):
    q, k, _ = features(target, 1, 3, N)
    own, identity = (
        near(**{n: x.to(target.device) for n, x in points_and_weight().items()}),
        torch.eye(N).to(q),
    )
    shares, lse = target.attention(q, k, identity, return_lse=True, **own)
    dropped, same_lse = target.attention(q, k, identity, dropout_p=0.5, return_lse=True, **own)
    torch.testing.assert_close((dropped, same_lse), (2 * shares * (dropped > 0), lse))
    assert 0.45 < (dropped > 0).sum() / (shares > 0).sum() < 0.55


def test_what_it_reads_is_never_stale_and_makes_no_new_program(target, monkeypatch):
    class Model:
        def __init__(self):
            self.reach, self.table = 5, torch.randn(2, 2 * N, device=target.device)

        def __call__(self, score, b, h, i, j):
            return torch.where((i - j).abs() < self.reach, score * FACTOR + self.table[h, i - j], -math.inf)

    (q, k, v), model = features(target, 1, 2, N), Model()
    target.attention(q, k, v, score_mod=model)
    kinds = len(KINDS)
    changes = [
        lambda: model.table.data.mul_(2),
        lambda: setattr(model, "table", -model.table),
        lambda: setattr(model, "reach", 9),
        lambda: monkeypatch.setitem(globals(), "FACTOR", 0.3),
    ]
    for change in changes:
        change()
        output = target.attention(q, k, v, score_mod=lambda *pair: model(*pair))
        with torch.device(target.device):
            torch.testing.assert_close(output, dense(q, k, v, model))
    assert len(KINDS) == kinds


def test_the_same_bits_twice_when_asked(fast):
    q, k, v = features(fast, 1, 2, 150)
    table, x = (torch.randn(shape, device=fast.device, requires_grad=True) for shape in [(2, 5), (150,)])

    def gradients():
        output = fast.attention(
            q, k, v, score_mod=lambda s, b, h, i, j: s + table[h, (i * j) % 5] * x[i] * x[j]
        )
        return torch.autograd.grad(output.square().sum(), [table, x])

    usual = gradients()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = gradients(), gradients()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first, usual)


def test_what_cannot_be_fused_runs_in_blocks_with_one_warning(fast, small_blocks):
    def make(x, weight):
        return {
            "score_mod": lambda score, b, h, i, j: (
                weight[h] * torch.sinc(score + (x[i] - x[j]).sort().values[1])
            ),
            "mask_mod": lambda b, h, i, j: (i - j).abs() < 30,
        }

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check(fast, make, points_and_weight(), (2, 3, N, N), fused=False)
    assert [(str(own.message).rpartition(": ")[2], own.filename.endswith("oracle.py")) for own in caught] == [
        ("it cannot fuse sort", True)
    ]


@pytest.mark.parametrize("extra", [torch.neg, torch.sinc], ids=["fused", "unfused"])
@pytest.mark.filterwarnings("ignore:sizegen runs")
def test_only_a_visible_pair_may_not_read_out_of_range(target, extra):
    (q, k, v), table = features(target, 1, 2, N), torch.randn(11, device=target.device)

    def attend(**options):
        return target.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + extra(table[j - i]), **options)

    def within(left, right):
        return lambda b, h, i, j: (j - i >= -left) & (j - i <= right)

    offsets = torch.arange(N) - torch.arange(N)[:, None]
    added = extra(table.cpu()[offsets.clamp(-11, 10)]).where((offsets >= -11) & (offsets <= 10), -math.inf)
    expected = dense(q.cpu(), k.cpu(), v.cpu(), added=added)
    torch.testing.assert_close(attend(mask_mod=within(11, 10)).cpu(), expected)
    torch.testing.assert_close(attend(bias=rpe.Window(11, 10)).cpu(), expected)
    for options in [
        {},
        {"mask_mod": within(11, 11)},
        {"bias": rpe.Window(12, 10)},
        {"is_causal": True, "pool": "mean"},
    ]:
        with pytest.raises(IndexError, match=r"visible pair.*shape \(11,\)"):
            attend(**options)


def test_a_token_s_own_fault_counts_only_if_it_is_visible(target):
    (q, k, v), x = features(target, 1, 2, N), torch.randn(N, device=target.device)
    options = {"score_mod": lambda score, b, h, i, j: score + x[j + 1]}
    output = target.attention(q, k, v, mask_mod=lambda b, h, i, j: j < N - 1, **options)
    torch.testing.assert_close(output, target.attention(q, k[:, :, :-1], v[:, :, :-1], **options))
    with pytest.raises(IndexError):
        target.attention(q, k, v, **options)
    with pytest.raises(ZeroDivisionError):
        target.attention(q, k, v, mask_mod=lambda b, h, i, j: i % (i - j) == 0)


def test_wild_indices_do_no_harm(native):
    (q, k, v), table = features(native, 1, 1, N), torch.randn(300, device=native.device, requires_grad=True)
    wild = torch.tensor([math.nan, math.inf, -1e30, 3e9, 0] * (N // 5), device=native.device)

    def score_mod(score, b, h, i, j):
        index = (wild[i] + wild[j]).long()
        return score + table[index] + table[index // -1 << (i - j)]

    output = native.attention(
        q, k, v, score_mod=score_mod, mask_mod=lambda b, h, i, j: (i % 5 == 4) & (j % 5 == 4)
    )
    assert torch.autograd.grad(output.sum(), table)[0].abs().max() < 1e-4  # every visible pair reads entry 0


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"score_mod": 3}, TypeError, "score_mod must be a function, not int"),
        ({"score_mod": lambda s, b, h, i, j: None}, TypeError, "must return a tensor"),
        ({"score_mod": lambda s, b, h, i, j: i > j}, TypeError, "must return a real number"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "must return a bool"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(2)}, ValueError, "one number for a pair"),
        ({"score_mod": lambda s, b, h, i, j: s if i > j else -s}, RuntimeError, "torch.where"),
        ({"score_mod": lambda s, b, h, i, j: s + math.exp(i)}, RuntimeError, "torch's functions"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(9)[s]}, IndexError, "must be an integer"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(9)[i, j]}, IndexError, "too many indices"),
        ({"score_mod": lambda s, b, h, i, j: Doubled.apply(s)}, RuntimeError, "autograd.Function"),
        ({"mask_mod": lambda b, h, i, j: (i - j) % 0 == 0}, ZeroDivisionError, "by zero"),
    ],
)
def test_mistakes_are_named(options, error, words):
    with pytest.raises(error, match=words):
        sizegen.attention(*torch.randn(3, 2, 5, 4), **options)


@pytest.mark.parametrize("shape", [(1, 2, 0, 5), (1, 2, 5, 0), (0, 2, 5, 5), (1, 1, 1, 1), (1, 2, 1, 130)])
def test_empty_and_single_tokens(target, shape):
    q, (k, v, _) = features(target, *shape[:3])[0], features(target, *shape[:2], shape[3])
    output = target.attention(
        q, k, v, score_mod=lambda s, b, h, i, j: s + (j - i) / 50, mask_mod=lambda b, h, i, j: True
    )
    added = (torch.arange(shape[3]) - torch.arange(shape[2])[:, None]) / 50
    torch.testing.assert_close(output.cpu(), dense(q.cpu(), k.cpu(), v.cpu(), added=added))


def test_under_torch_compile_no_length_or_closure_compiles_again():
    from torch._dynamo.testing import CompileCounter

    def layer(q, x, weight):
        return sizegen.attention(q.sin(), q, q, **near(2 * x, weight)).cos()

    counter = CompileCounter()
    compiled = torch.compile(layer, backend=counter, dynamic=True)
    frames = []
    for tokens in (20, 33, 47):
        inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, tokens, 8), (tokens, 5), (3,)]]
        results = [(y, *torch.autograd.grad(y.sum(), inputs)) for y in (compiled(*inputs), layer(*inputs))]
        torch.testing.assert_close(*results)
        frames.append(counter.frame_count)
    assert frames[0] == frames[-1] > 0
