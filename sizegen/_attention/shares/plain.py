"""The two passes of the reference back end, in terms of a softmax state that other keys have entered too."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sizegen._attention import reference
from sizegen._attention.call import Call, Softmax
from sizegen._attention.plan import Side

SIDES: tuple[Side, ...] = ("queries",)
PLANS_ON_HOST = False


def forward(call: Call) -> Softmax:
    outputs, statistics = [], []
    for logits, kept, value in _segments(call):
        largest = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).amax(3, keepdim=True)
        largest = largest.masked_fill(largest == -torch.inf, 0)
        weights = (logits - largest).exp()
        total = weights.sum(3, keepdim=True)
        reciprocal = total.reciprocal().masked_fill(total == 0, 0)
        outputs.append(weights * reciprocal * kept @ value)
        statistics.append(torch.stack([largest, reciprocal])[..., 0])
    return Softmax(torch.cat(outputs, 2), torch.cat(statistics, 3))


def surrogate(call: Call, state: Softmax, upstream: Tensor) -> Tensor:
    """A number whose gradient is this call's part of the true one: sum of P_ij (G_i . v_j - G_i . O_i)."""
    upstream, of_lse = upstream[..., :-1], upstream[..., -1:]
    projection = (upstream * state.output).sum(3, keepdim=True) - of_lse
    sums, start = [], 0
    for logits, kept, value in _segments(call):
        rows = slice(start, start + logits.shape[2])
        largest, reciprocal = state.statistics[..., rows, None]
        weights = (logits - largest).exp() * reciprocal
        products = upstream[:, :, rows].to(value.dtype) @ value.mT
        sums.append((weights * (kept * products - projection[:, :, rows])).sum())
        start = rows.stop
    return torch.stack(sums).sum()


def _segments(call: Call) -> Iterator[tuple[Tensor, Tensor | float, Tensor]]:
    """The logits, dropout's factors, and the values for each head. Both passes draw the same factors."""
    generator = None
    if call.seed is not None:
        generator = torch.Generator(call.query.device).manual_seed(int(call.seed))
    for segment in [call] if call.segments is None else call.split(list(range(len(call.segments)))):
        logits, value = reference.logits_and_values(segment)
        kept: Tensor | float = 1.0
        if generator is not None:
            kept = torch.empty_like(logits).bernoulli_(1 - call.dropout, generator=generator) / (
                1 - call.dropout
            )
        yield logits, kept, value
