"""Both passes of a call, as autograd sees them. The backward pass fetches the shares again."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from sizegen._attention import Backward, Forward, Problem, added
from sizegen.distributed._ranks import Ranks, Transfers
from sizegen.distributed._tour import Step, length, swap, tour


class Job(NamedTuple):
    ranks: Ranks
    problem: Problem
    steps: list[Step]
    serial: int  # the same on every rank
    fingerprint: str  # of the biases


class Attend(torch.autograd.Function):
    """Takes a job, the features, the rows' weights in a pooled sum, and the inputs of the biases."""

    @staticmethod
    def forward(ctx: Any, job: Job, *tensors: Any) -> tuple[Tensor, Tensor]:
        ranks, problem = job.ranks, job.problem
        query, key, value, row_weight, *inputs = tensors
        with ranks.until_next_meeting():
            rows = Forward(problem.whole, problem.rows, query, value.shape[3], any(ctx.needs_input_grad[5:]))
        for step, share in tour(ranks, job.steps, (key, value)):
            with ranks.until_next_meeting():
                if length(step.keys) and ranks.failure is None:
                    rows.add(step.keys, *share)
        with ranks.until_next_meeting():
            state = rows.result()
            output = (
                state.output
                if problem.pool is None
                else problem.summed(state.output, row_weight).contiguous()
            )
            lse = state.lse(1).to(torch.promote_types(query.dtype, torch.float32))
        ranks.meet(f"the forward pass of call {job.serial}")
        if problem.pool is not None:
            ranks.add_up([output])
        # Only saved tensors are freed after the backward pass, and seen by checkpointing.
        ctx.job, ctx.trained = job, [tensor for tensor in inputs if tensor.requires_grad]
        ctx.save_for_backward(query, key, value, row_weight, *state, *ctx.trained)
        del problem.features
        return output, lse

    @staticmethod
    def backward(ctx: Any, of_output: Tensor, of_lse: Tensor) -> tuple[Tensor | None, ...]:
        ranks, saved = ctx.job.ranks, ()
        with ranks.until_next_meeting():
            saved = ctx.saved_tensors
            inputs, fingerprint = ctx.job.problem.whole.inputs()
            trained = [id(tensor) for tensor in inputs if tensor.requires_grad]
            if fingerprint != ctx.job.fingerprint or trained != list(map(id, ctx.trained)):
                raise RuntimeError(
                    "a bias, mask or function, or a tensor that it reads, has changed since the forward pass"
                )
        ranks.meet(f"the backward pass of call {ctx.job.serial}")
        return None, *_Gradients.apply(ctx, of_output, of_lse, *saved)


class _Gradients(torch.autograd.Function):
    """Stands in the graph of a gradient, so that differentiating that is an error and not a zero."""

    @staticmethod
    def forward(
        ctx: Any, first: Any, of_output: Tensor, of_lse: Tensor, *saved: Any
    ) -> tuple[Tensor | None, ...]:
        ranks, problem, steps, serial, _ = first.job
        query, key, value, row_weight, output, statistics, *_ = saved
        wanted, of_weight, rows = first.needs_input_grad[1:], None, None
        with ranks.until_next_meeting():
            if problem.pool is not None:
                of_output, of_weight = _through_sum(problem, output, row_weight, of_output, wanted[3])
            of_output = torch.cat([of_output, of_lse[..., None]], 3)
            rows = Backward(
                problem.whole, problem.rows, query, (output, statistics), of_output, wanted[:3], first.trained
            )
        of_keys = _tour_backward(ranks, steps, rows, (key, value), wanted[1:3])
        with ranks.until_next_meeting():
            assert rows is not None
            parts = iter(_or_zeros(leaf.grad, leaf).contiguous() for leaf in rows.leaves)
            shared = [of_weight, *[next(parts) if flag else None for flag in wanted[4:]]]
            own = zip((rows.of_query, *of_keys), (query, key, value), wanted, strict=False)
            of_features = [_or_zeros(gradient, like) if flag else None for gradient, like, flag in own]
        ranks.meet(f"the end of the backward pass of call {serial}")
        ranks.add_up([gradient for gradient in shared if gradient is not None])
        return *of_features, *shared

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError(
            "sizegen.distributed.attention has no second derivative; sizegen.attention, in one process, has one"
        )


def _through_sum(
    problem: Problem, output: Tensor, row_weight: Tensor | None, upstream: Tensor, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the rows and of their weights. All ranks hold the same `upstream`, so it is not summed."""
    output = output.detach().requires_grad_()
    weight = None if row_weight is None else row_weight.detach().requires_grad_(trains_weight)
    with torch.enable_grad():
        problem.summed(output, weight).backward(upstream)
    assert output.grad is not None
    return output.grad, None if weight is None or weight.grad is None else weight.grad.contiguous()


def _tour_backward(
    ranks: Ranks, steps: list[Step], rows: Backward | None, own: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of a rank's own keys and values. Those of a share return during the work on the next."""
    totals: list[Tensor | None] = [None, None]
    chosen = [index for index, flag in enumerate(wanted) if flag]
    arriving: list[Tensor] = []
    transfers, lent = Transfers(ranks), slice(0, 0)

    def collect() -> None:
        transfers.wait()
        with ranks.until_next_meeting():
            for index, part in zip(chosen, arriving, strict=False):
                totals[index] = added(totals[index], part if length(lent) else None, lent, own[index])
        arriving.clear()

    for step, share in tour(ranks, steps, own):
        parts: list[Tensor | None] = [None, None]
        with ranks.until_next_meeting():
            if length(step.keys) and rows is not None and ranks.failure is None:
                parts = rows.add(step.keys, *share)
        collect()
        arriving, lent = [_or_zeros(parts[index], share[index]) for index in chosen], step.lent
        if step.owner != ranks.rank:
            arriving, transfers = swap(ranks, arriving, step.owner, length(lent), step.reader)
    collect()
    return totals


def _or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(like.shape) if gradient is None else gradient.to(like.dtype)
