"""Functions of the kinds that models use, each against torch's own evaluation."""

import math

import pytest
import torch
from function_oracle import check
from torch.nn import functional
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

B, H, L, S = SHAPE = (2, 3, 70, 75)
GALLERY = {}


def case(**makers):
    """Each keyword makes one captured tensor. The function takes those, and then the arguments of a pair."""

    def register(function):
        name = "mask_mod" if function.__name__.endswith("_mask") else "score_mod"
        GALLERY[function.__name__] = (
            makers,
            lambda **own: {name: lambda *pair: function(*own.values(), *pair)},
        )

    return register


def normal(*shape):
    return lambda: torch.randn(shape)


def integers(end, *shape, dtype=torch.int64):
    return lambda: torch.randint(end, shape).to(dtype)


@case(slopes=normal(H))
def alibi(slopes, score, b, h, i, j):
    return score + 0.1 * slopes[h] * (j - i)


@case()
def alibi_from_the_head(score, b, h, i, j):
    return score - torch.exp2(-(h + 1) * 8.0 / H) * (i - j).abs()


@case(cap=lambda: torch.tensor(1.5))
def soft_cap(cap, score, b, h, i, j):
    return cap * torch.tanh(score / cap)


@case(x=normal(B, L, 3), y=normal(B, S, 3), weight=normal(H))
def distance(x, y, weight, score, b, h, i, j):
    return score + weight[h] * torch.linalg.vector_norm(x[b, i] - y[b, j])


@case(x=normal(S, 3), width=normal(H), cell=lambda: 2 * torch.eye(3) + 0.2 * torch.randn(3, 3))
def periodic_gaussian(x, width, cell, score, b, h, i, j):
    fractions = (x[i] - x[j]) @ torch.linalg.inv(cell)
    return score + width[h] * torch.exp(-((fractions - fractions.round()) @ cell).square().sum(-1))


@case(table=normal(32, H))
def t5_buckets(table, score, b, h, i, j):
    apart = (j - i).abs()
    far = 8 + (torch.log(apart.float() / 8) / math.log(128 / 8) * 8).long()
    bucket = torch.where(apart < 8, apart, torch.min(far, torch.full_like(far, 15)))
    return score + table[bucket + 16 * (j > i), h]


@case(coords=integers(12, S, 3), table=normal(H, 3, 9))
def one_table_read_three_times(coords, table, score, b, h, i, j):
    steps = (coords[j] - coords[i]).clamp(-4, 4) + 4
    return score + sum(table[h, axis, steps[axis]] for axis in range(3))


@case(coords=integers(12, S, 3), table=normal(27, H))
def a_vector_of_indices(coords, table, score, b, h, i, j):
    return score + table[(coords[j] - coords[i]).clamp(-4, 4) + 4 + 9 * torch.arange(3), h].sum()


@case(index=integers(200, L, S), table=normal(200, H))
def swin(index, table, score, b, h, i, j):
    return score + table[index[i][j]][h]


@case(bias=normal(B, H, L, S))
def a_stored_bias(bias, score, b, h, i, j):
    return score + bias[b][h][i][j]


@case(products=normal(B, H, L, 7))
def shaw(products, score, b, h, i, j):
    return score + products[b, h, i].cumsum(0)[(j - i).clamp(-3, 3)]


@case(types=integers(4, S, dtype=torch.int32), x=normal(S, 2), scales=normal(4, 4), mix=normal(H, 5))
def typed_basis(types, x, scales, mix, score, b, h, i, j):
    apart = scales[types[i], types[j]] * (x[i] - x[j]).abs().amax()
    return score + mix[h].dot(torch.exp(-((apart - torch.linspace(0, 2, 5).to(x)) ** 2)))


@case(x=normal(S, 2), first=normal(4, 2), offsets=normal(4), second=normal(H, 4))
def a_small_network(x, first, offsets, second, score, b, h, i, j):
    return (
        score + functional.linear(functional.silu(functional.linear(x[i] - x[j], first, offsets)), second)[h]
    )


@case(gates=normal(B, H, S))
def forgetting(gates, score, b, h, i, j):
    sums = functional.logsigmoid(gates + 3).cumsum(-1)
    return torch.where(i >= j, score + sums[b, h, i] - sums[b, h, j], -math.inf)


@case(gain=normal(L), shift=normal(S))
def in_place(gain, shift, score, b, h, i, j):
    score = score * gain[i].sigmoid()
    score += shift[j]
    return score.masked_fill((i + j) % 5 == 0, 0.5)


@case(x=normal(S))
def without_the_score(x, score, b, h, i, j):
    return torch.cos(x[i] - x[j]) + (x[i] * x[j]).detach()


@case(bytes=integers(256, S, dtype=torch.uint8))
def integers_wrap_as_in_torch(bytes, score, b, h, i, j):
    hashed = ((i * 6364136223846793005 + j * 1442695040888963407) >> 33) % 7
    return score + (bytes[i] - bytes[j]) / 128 + hashed / 4 + (i - j) // 7 % 3 + torch.fmod(i - j, 5) / 8


@case()
def window_mask(b, h, i, j):
    return (i - j).abs() <= 3 * (h + 1)


@case(documents=lambda: torch.randint(4, (B, S)).sort().values, prefix=integers(20, B))
def documents_and_prefix_mask(documents, prefix, b, h, i, j):
    causal = or_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: j < prefix[b])
    return and_masks(causal, noop_mask, lambda b, h, i, j: documents[b, i] == documents[b, j])(b, h, i, j)


@case()
def neighbourhood_mask(b, h, i, j):
    x, y = (i // 9).clamp(1, 7), (i % 9).clamp(1, 7)
    return ((x - j // 9).abs() <= 1) & ((y - j % 9).abs() <= 1)


@case(x=lambda: torch.randint(4, (S, 3)).float())
def radius_on_a_lattice_mask(x, b, h, i, j):
    return (x[i] - x[j]).norm() <= 2


@case(allowed=integers(2, L, S, dtype=torch.bool), real=integers(2, S, dtype=torch.bool))
def stored_mask(allowed, real, b, h, i, j):
    return allowed[i, j] ^ ~real[j]


@pytest.mark.parametrize("name", GALLERY)
def test_it_matches_torch(target, name):
    makers, make = GALLERY[name]
    check(target, make, {name: maker() for name, maker in makers.items()}, SHAPE)
