"""The modules pass `score_mod` and `mask_mod` on."""

import math

import pytest
import torch
from torch.testing import assert_close

from sizegen import nn

TOKENS, WIDTH, HEADS = 11, 16, 2
OFFSETS = torch.arange(TOKENS) - torch.arange(TOKENS)[:, None]


def near(b, h, i, j):
    return (j - i).abs() <= 2


def test_multihead_attention_matches_torchs_with_a_stored_mask():
    theirs, ours = torch.nn.MultiheadAttention(WIDTH, HEADS), nn.MultiheadAttention(WIDTH, HEADS)
    ours.load_state_dict(theirs.state_dict())
    x, slopes = torch.randn(TOKENS, 3, WIDTH), torch.randn(3, HEADS, requires_grad=True)
    mask = (slopes.view(-1, 1, 1) * OFFSETS).masked_fill(OFFSETS.abs() > 2, -math.inf)

    def sloped(score, b, h, i, j):
        return score + slopes[b, h] * (j - i)

    results = (
        ours(x, x, x, need_weights=True, score_mod=sloped, mask_mod=near),
        theirs(x, x, x, attn_mask=mask),
    )
    assert_close(*results)
    assert_close(*(torch.autograd.grad(output.square().sum(), slopes) for output, _ in results))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_inputs():
    module, sequences = nn.MultiheadAttention(WIDTH, HEADS), [torch.randn(n, WIDTH) for n in (7, 5)]
    nested = torch.nested.nested_tensor(sequences)
    outputs = module(nested, nested, nested, mask_mod=near)[0].unbind()
    assert_close(list(outputs), [module(x, x, x, mask_mod=near)[0] for x in sequences])


def test_extra_keys_have_no_index():
    x = torch.randn(TOKENS, WIDTH)
    with pytest.raises(ValueError, match="nor in a score_mod or mask_mod"):
        nn.MultiheadAttention(WIDTH, HEADS, add_zero_attn=True)(x, x, x, mask_mod=near)


def test_a_transformer_applies_them_in_every_layer():
    plain = nn.Transformer(3, WIDTH, 2, num_heads=HEADS)
    encoded = nn.Transformer(3, WIDTH, 2, num_heads=HEADS, encodings=[nn.Offset(HEADS, 2), nn.Window(2, 2)])
    x, slopes = torch.randn(2, TOKENS, 3), torch.randn(HEADS)
    tables = {name: slopes[:, None] * torch.arange(-2, 3) for name in encoded.state_dict() if "table" in name}
    encoded.load_state_dict(plain.state_dict() | tables)
    output = plain(x, score_mod=lambda score, b, h, i, j: score + slopes[h] * (j - i), mask_mod=near)
    assert_close(output, encoded(x))
