"""Plans for the check on first use: they visit every pair of a small call, through lists like a real call's."""

import itertools

import torch

from sizegen._attention.call import Call
from sizegen._attention.plan import LEAF, Plan, Side
from sizegen._bias import Term


def with_sample_plans(call: Call, like: dict[Side, Plan]) -> list[Call]:
    """One call for each side, the queries' first. It has as many queries as keys."""
    form, device, shape = next(iter(like.values())), call.query.device, call.shape()._replace(greatest=None)
    runs = [
        torch.arange(stop - 1, start - 1, -1, device=device)
        for start, stop in itertools.pairwise(shape.bounds()[1])
    ]
    order = torch.cat(runs).int()[None]
    tiles = shape.plan("queries", LEAF, False, torch.int64, device).tiles.clone()
    start, stop, first, last, origin = tiles[0, 0, :, :5].clone().unbind(1)
    if form.visits is not None:
        tiles[..., 2], tiles[..., 3], tiles[..., 6] = (
            0,
            last - first,
            torch.searchsorted(start.contiguous(), first.contiguous()),
        )
        own = None if form.outer_order is None else order
        plan = Plan(tiles, own, own, start.int(), LEAF, LEAF)
        return [call._replace(plans={"queries": plan, "keys": plan})]

    lists = torch.cat([order[0, begin:end] for begin, end in zip(first.tolist(), last.tolist(), strict=True)])
    plan = Plan(tiles, order, height=LEAF).with_lists(lists, (last - first).cumsum(0))
    tile = torch.repeat_interleave(last - first)[:, None]
    outer = order[0, (start[tile] + torch.arange(LEAF, device=device)).minimum(stop[tile] - 1)]

    def listed(term: Term, side: Side) -> Term:
        if not term.numbers.get("listed"):
            return term
        rows, keys = (outer, lists[:, None]) if side == "queries" else (lists[:, None], outer)
        panels = {
            name: x[:, :, rows, keys - origin[tile]] for name, x in term.operands.items() if x.ndim == 4
        }
        return term._replace(operands=term.operands | panels)

    sides: list[Side] = ["queries", "keys"]
    return [
        call._replace(plans={side: plan}, terms=tuple(listed(term, side) for term in call.terms))
        for side in sides
    ]
