"""Each operation, and seeded random programs, against torch's own evaluation."""

import math
import operator
import random

import pytest
import torch
from function_oracle import check, on_every_pair
from torch.nn import functional

import sizegen
from sizegen._attention import arguments, prepared
from sizegen._bias import Interval

TOKENS = 40
SPECIAL = [
    0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    1.5,
    2.5,
    2.0,
    8.0,
    1e-4,
    -1e-4,
    1e-12,
    30.0,
    -30.0,
    200.0,
    math.inf,
    -math.inf,
    math.nan,
]
BINARY = """add sub mul div floor_divide remainder fmod pow minimum maximum clamp_min clamp_max atan2 hypot logaddexp
lt le gt ge eq ne logical_and logical_or logical_xor"""
UNARY = """neg positive abs sign square relu floor ceil round trunc frac sqrt rsqrt reciprocal exp exp2 expm1 log log2
log10 log1p sin cos tan tanh sinh cosh atanh asin acos atan erf erfc sigmoid softplus logsigmoid silu gelu elu
leaky_relu nan_to_num isnan isinf isfinite logical_not"""
OF_INTEGERS = (
    """add sub mul div floor_divide remainder fmod minimum maximum lt eq bitwise_and bitwise_or bitwise_xor"""
)


def of_torch(name):
    return getattr(torch, name, None) or getattr(functional, name)


def values_of(target, function, x, y):
    """`function(x[i], y[j])` as the kernels have it: the lse of a row that sees one key, which its head names."""
    zeros = torch.zeros(len(y), max(len(x), len(y)), 1, device=target.device)
    x, y = x.to(target.device), y.to(target.device)

    def score_mod(score, b, h, i, j):
        return torch.where(j == h, function(x[i], y[j]).float(), -math.inf)

    features = zeros[:, : len(x)], zeros[:, : len(y)], zeros[:, : len(y)]
    assert sizegen.explain(*features, score_mod=score_mod, backend=target.backend).fused == ("score_mod",)
    return target.attention(*features, score_mod=score_mod, return_lse=True)[1].T.cpu()


def assert_same(result, expected, tolerance):
    """The lse cannot tell +inf from NaN."""
    undefined = expected.isnan() | (expected == math.inf)
    assert not result[undefined].isfinite().any()
    torch.testing.assert_close(result[~undefined], expected[~undefined], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_unary_functions(native, dtype):
    x, y = (
        torch.cat([torch.tensor(SPECIAL), 3 * torch.randn(100)]).to(dtype),
        torch.tensor([0, 0.25], dtype=dtype),
    )
    for name in UNARY.split():
        expected = of_torch(name)((x[:, None] + y).double()).float()
        kept = (expected.abs() < 1e30) | ~expected.isfinite()  # the lse is in float32, and perhaps in base 2
        kept &= (x[:, None] + y).isfinite() | (name not in ("gelu", "silu", "nan_to_num"))
        result = values_of(native, lambda x, y, name=name: of_torch(name)(x + y), x, y)
        assert_same(
            result[kept],
            expected[kept],
            1e-5 if name in ("tan", "exp", "exp2", "expm1", "sinh", "cosh") else 2e-6,
        )


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_functions(native, name):
    x = torch.cat([torch.tensor([0, 1, -1, 0.5, 2, -2, 3, math.nan]), 3 * torch.randn(12)])
    expected = of_torch(name)(x[:, None], x).float()
    assert_same(values_of(native, of_torch(name), x, x), expected, 1e-5 if name == "pow" else 2e-6)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_overflow_and_divide_as_in_torch(native, dtype):
    info = torch.iinfo(dtype)
    x = torch.tensor(
        [1, 2, 3, 7, 100, info.max, info.max - 1, info.max // 3, *([-2, -7, info.min + 1] * (info.min < 0))],
        dtype=dtype,
    )
    shifts = [
        lambda x, y: x << (y & 3),
        lambda x, y: x >> (y & 7),
        lambda x, y: ~(x * y),
        lambda x, y: (x - y) ** 2,
    ]
    for function in [
        *map(of_torch, OF_INTEGERS.split()),
        *shifts,
        lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    ]:

        def digits(x, y, function=function):  # float32 would hide the low ones
            result = function(x, y)
            return result.log2().nan_to_num(0) if result.is_floating_point() else result.long() % 1009

        assert_same(values_of(native, digits, x, x), digits(x[:, None], x).float(), 1e-6)


def test_buckets_fall_as_in_torch(fast):
    """Each power of two lies on a bucket's edge, where one bit of the logarithm decides."""

    def buckets(x, y):
        return (torch.log((x - y) / 8) / math.log(16) * 8).long() + 100 * torch.log2(x - y).floor()

    x, y = torch.arange(9.0, 300), torch.tensor([0.0, 1])
    assert torch.equal(values_of(fast, buckets, x, y), buckets(x[:, None], y))


class Programs:
    """Random expressions. Floats stay of the order of 1, and only integers meet a step, so rounding cannot flip one."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def of(self, makers, depth):
        function, *kinds = self.random.choice([own for own in makers if (len(own) > 1) == (depth > 0)])
        if not kinds:
            return function
        inputs = [getattr(self, kind)(self.random.randrange(max(depth - 2, 0), depth)) for kind in kinds]
        return lambda t: function(t, *[own(t) for own in inputs])

    def one_of(self, functions):
        function = self.random.choice(functions)
        return lambda t, *inputs: function(*inputs)

    def real(self, depth):
        number, axis = self.random.uniform(0.5, 2), self.random.randrange(3)
        unary = [
            torch.tanh,
            torch.sin,
            torch.cos,
            torch.sigmoid,
            torch.erf,
            torch.atan,
            functional.softplus,
            torch.neg,
        ]
        unary += [
            lambda x: torch.exp(-x * x),
            lambda x: (x * x + number).log(),
            lambda x: (x * x + 1) ** -number,
        ]
        unary += [lambda x: torch.log1p(x * x), lambda x: (1 + x * x).rsqrt(), lambda x: number - x / number]
        binary = [operator.add, operator.sub, operator.mul, torch.logaddexp, lambda x, y: x / (1 + y * y)]
        binary += [lambda x, y: torch.atan2(x, 1 + y * y), lambda x, y: torch.lerp(x, y, 0.3)]
        leaves = [
            lambda t: t["score"],
            lambda t: t["x"][t["b"], t["i"], axis],
            lambda t: t["x"][t["b"], t["j"]][axis],
        ]
        leaves += [
            lambda t: t["w"][t["h"]],
            lambda t: t["w"][t["b"]],
            lambda t: t["x"][0, t["i"]] @ t["x"][1, t["j"]] / 2,
        ]
        return self.of(
            [
                *[(leaf,) for leaf in leaves],
                (self.one_of(unary), "real"),
                (self.one_of(unary), "real"),
                (self.one_of(binary), "real", "real"),
                (self.one_of(binary), "real", "real"),
                (lambda t, flag, x, y: torch.where(flag, x, y), "flag", "real", "real"),
                (lambda t, k, x: x * t["table"][t["h"], k % 11 - 5], "integer", "real"),
                (lambda t, k, flag, x: x * flag + k.clamp(-4, 4) / 4, "integer", "flag", "real"),
            ],
            depth,
        )

    def integer(self, depth):
        number = self.random.choice([2, 3, 7, -5, 2**20])
        unary = [torch.abs, torch.neg, lambda k: k // number, lambda k: k % number, lambda k: k * number]
        unary += [lambda k: k >> 1, lambda k: k.clamp(max=number), lambda k: k.int(), lambda k: number - k]
        binary = [
            operator.add,
            operator.sub,
            operator.mul,
            operator.and_,
            operator.xor,
            torch.minimum,
            torch.max,
        ]
        leaves = [operator.itemgetter(name) for name in "bhijij"] + [
            lambda t: t["j"] - t["i"],
            lambda t: t["z"][t["j"]],
        ]
        return self.of(
            [
                *[(leaf,) for leaf in leaves],
                (self.one_of(unary), "integer"),
                (self.one_of(binary), "integer", "integer"),
                (lambda t, k, m: k // (m.abs() % 5 + 1), "integer", "integer"),
                (lambda t, flag, k, m: torch.where(flag, k, m), "flag", "integer", "integer"),
                (lambda t, k: t["z"][k % TOKENS], "integer"),
            ],
            depth,
        )

    def flag(self, depth):
        compare = self.random.choice([operator.lt, operator.le, operator.ge, operator.ne])
        combine = self.random.choice([operator.and_, operator.or_, operator.xor, lambda p, q: p | ~q])
        return self.of(
            [
                (lambda t: t["i"] >= t["j"],),
                (lambda t: t["z"][t["i"]] != t["z"][t["j"]],),
                (lambda t: t["j"] % 3 > 0,),
                (lambda t, k, m: compare(k, m), "integer", "integer"),
                (lambda t, p, q: combine(p, q), "flag", "flag"),
            ],
            depth,
        )


def random_case(seed):
    programs = Programs(seed)
    real, flag = programs.real(5), programs.flag(3)
    torch.manual_seed(seed)
    tensors = {
        "x": torch.randn(2, TOKENS, 3),
        "w": torch.randn(2),
        "table": torch.randn(2, 6),
        "z": torch.randint(-3, 4, (TOKENS,)),
    }

    def make(**own):
        def score_mod(score, *indices):
            return score * (seed % 2) + real(
                {"score": score, **dict(zip("bhij", indices, strict=True)), **own}
            )

        return {
            "score_mod": score_mod,
            "mask_mod": lambda *indices: flag(dict(zip("bhij", indices, strict=True)) | own),
        }

    return make, tensors


@pytest.mark.parametrize("seeds", [range(start, start + 15) for start in range(0, 60, 15)], ids=str)
def test_random_programs(native, seeds):
    for seed in seeds:
        check(native, *random_case(seed), (2, 2, TOKENS, TOKENS))


@pytest.mark.parametrize("seed", range(100, 112))
def test_a_random_program_on_every_back_end(target, seed):
    check(target, *random_case(seed), (2, 2, TOKENS, TOKENS))


def test_bounds_hold_on_every_tile():
    """And the terms' own formulas, which second derivatives use, add up to the function."""
    for seed in range(60):
        make, tensors = random_case(seed)
        q, functions = torch.randn(2, 2, TOKENS, 4), make(**tensors)
        call = prepared.prepare(*arguments.normalised(arguments.Request(q, q, q, **functions))).call
        score = logits = q @ q.mT
        for term in call.terms:
            values = term.formula(slice(0, TOKENS), slice(0, TOKENS), logits).expand_as(score)
            values = values.float().log() if values.dtype == torch.bool else values
            logits = values if term.kind._changes_score else logits + values
            tiles = torch.cartesian_prod(*[torch.arange(TOKENS // 4)] * 2).T
            boxes = {
                name: Interval(
                    *[
                        end[:, tiles[int(role.per == "key")]].double()
                        for end in own[0].unflatten(1, (-1, 4)).aminmax(dim=2)
                    ]
                )
                for (name, own), role in zip(term.operands.items(), term.kind._roles.values(), strict=True)
                if role.per != "head"
            }
            bound = term.bound(Interval(*torch.zeros(2, 1, tiles.shape[1])), boxes)
            largest = functional.max_pool2d(values[0], 4).flatten(1)
            assert (largest <= bound + 1e-6 * largest.abs().nan_to_num(0, 0)).all(), seed
        expected = on_every_pair(functions["score_mod"], score.shape, score)
        torch.testing.assert_close(
            logits, expected.masked_fill(~on_every_pair(functions["mask_mod"], score.shape), -math.inf)
        )
