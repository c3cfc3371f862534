"""A model on torch's attention with a stored bias, and the same model on ours, train alike for 200 steps."""

import copy

import torch
from torch.nn.functional import cross_entropy

import sizegen

WIDTH, HEADS, TOKENS, BATCH, SYMBOLS, REACH = 32, 4, 48, 8, 6, 8


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.readout = torch.nn.Embedding(SYMBOLS, WIDTH), torch.nn.Linear(WIDTH, SYMBOLS)
        self.attentions = torch.nn.ModuleList(
            torch.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True) for _ in range(2)
        )
        self.table = torch.nn.Parameter(torch.zeros(HEADS, 2 * REACH + 1))
        self.weight = torch.nn.Parameter(torch.zeros(HEADS))

    def forward(self, symbols, points):
        state = self.embedding(symbols)
        for attention in self.attentions:
            normed = torch.nn.functional.layer_norm(state, [WIDTH])
            state = state + attention(normed, normed, normed, need_weights=False, **self.bias(points))[0]
        return self.readout(state)

    def bias(self, points):
        if isinstance(self.attentions[0], sizegen.nn.MultiheadAttention):
            return {"bias": sizegen.rpe.Offset(self.table) + sizegen.rpe.Distance(points, self.weight)}
        offsets = (torch.arange(TOKENS) - torch.arange(TOKENS)[:, None]).clamp(-REACH, REACH) + REACH
        distances = (points[:, None, :, None] - points[:, None, None]).norm(dim=-1)
        return {"attn_mask": (self.table[:, offsets] + self.weight[:, None, None] * distances).flatten(0, 1)}


def losses(model):
    """The task is to name the symbol three places back, which only the offset table can find."""
    generator = torch.Generator().manual_seed(1)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    curve = []
    for _ in range(200):
        symbols = torch.randint(SYMBOLS, (BATCH, TOKENS), generator=generator)
        logits = model(symbols, torch.rand(BATCH, TOKENS, 3, generator=generator))
        loss = cross_entropy(logits[:, 3:].mT, symbols[:, :-3])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return torch.tensor(curve)


def test_same_loss_curve():
    theirs = Model()
    ours = copy.deepcopy(theirs)
    ours.attentions = torch.nn.ModuleList(
        sizegen.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True) for _ in range(2)
    )
    ours.load_state_dict(theirs.state_dict())
    curve, expected = losses(ours), losses(theirs)
    print(f"loss {expected[0]:.3f} to {expected[-1]:.4f}; largest gap {(curve - expected).abs().max():.1e}")
    assert expected[-1] < expected[0] / 10
    # Training magnifies rounding. The gaps reach 4e-7 in 20 steps and 2e-5 in all, and torch's own curve moves
    # by 4e-7 and 6e-6 when its first weights move by one rounding. Offsets that are 0.1% off give 3e-5 and 2e-2.
    torch.testing.assert_close(curve[:20], expected[:20], atol=2e-6, rtol=0)
    torch.testing.assert_close(curve, expected, atol=1e-4, rtol=0)
