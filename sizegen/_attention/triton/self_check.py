"""Compares one variant of the kernels with the reference, on a small random call that runs the same machine code."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import cast

import torch
from torch import Tensor

from sizegen._attention import passes, reference
from sizegen._attention.call import Address, Call, Softmax
from sizegen._attention.triton import chips, gradients, outputs
from sizegen._attention.triton.packing import Job, pack
from sizegen._attention.triton.sample_plans import with_sample_plans
from sizegen._bias import Role, Term

_HEADS = 2
_INNER_TILES = 4  # enough to fill a pipeline of three stages, and to go round once more
# Relative to a result's largest entry. These are several times what rounding gives; wrong code errs by far more.
_FLOAT32_TOLERANCE = 1e-4
_ROUNDINGS_OF_HALF = 6
_SMALLEST_SIZE = 1e-30  # a formula may hide every pair
_FORMULA_TOLERANCE = 1e-2


def why_wrong(job: Job) -> str | None:
    # A new thread has none of the caller's modes: no autocast, transform, inference mode or saved-tensor hook.
    verdict: Future[str | None] = Future()

    def check() -> None:
        try:
            verdict.set_result(_why_wrong(job))
        except BaseException as error:
            verdict.set_exception(error)

    threading.Thread(target=check).start()  # an executor would refuse once the main thread has ended
    return verdict.result()


def _why_wrong(job: Job) -> str | None:
    generator = torch.Generator().manual_seed(0)
    call = _miniature(job, generator)
    expected, upstream = _by_reference(call, generator)
    tolerance = _FLOAT32_TOLERANCE
    if call.query.dtype != torch.float32 or job.variant.precision == "tf32":
        tolerance = _ROUNDINGS_OF_HALF * max(
            torch.finfo(call.query.dtype).eps, torch.finfo(torch.float16).eps
        )
    # A formula is checked on the user's own numbers, which may be undefined or ill-conditioned in places.
    if has_formula := any(term.kind._has_program() for term in call.terms):
        tolerance = max(tolerance, _FORMULA_TOLERANCE)
    try:
        with chips.selected(job.call.query.device), torch.no_grad():
            results = _by_kernels(job, call, upstream)
    except (torch.OutOfMemoryError, torch.AcceleratorError, MemoryError, OSError):
        raise  # these say nothing of the kernels, and may pass
    except Exception as failure:  # whatever stops the compiler here would stop it in the user's call
        cause: BaseException = failure
        while cause.__cause__ is not None:  # Triton wraps it once for each function, with that one's source
            cause = cause.__cause__
        return ": ".join([type(cause).__name__, *str(cause).strip().splitlines()[-1:]])
    for address, result in results:
        if has_formula:
            if not expected["output"].isfinite().all() or not (defined := expected[address].isfinite()).any():
                continue
            result, expected[address] = result.cpu().where(defined, 0), expected[address].where(defined, 0)
        size = expected[address].abs().max().clamp(min=_SMALLEST_SIZE)
        if address != "output" and (call.at(address)[0].per == "head" or result.shape[-1] == 1):
            # A sum over many pairs may cancel; its rounding does not.
            size = size.maximum(expected["query"].norm())
        errors = (result.cpu() - expected[address]).abs() / size
        # Rounding may put a pair on the other side of a kink, which changes the gradients of its two points.
        of_points = address != "output" and call.at(address)[0].coordinates
        error = float(errors.quantile(0.97) if of_points else errors.max())
        if has_formula:
            error = float(errors.flatten().kthvalue(-(-9 * errors.numel() // 10)).values)
        if not error <= tolerance:
            name = address if isinstance(address, str) else address[1]
            what = "the output" if address == "output" else f"the gradient of {name}"
            return f"{what} errs by {error:.1e} of its size, where {tolerance:.0e} is allowed"
    return None


def _miniature(job: Job, generator: torch.Generator) -> Call:
    """Random numbers on the CPU, in the form of the job's call."""
    call, sides = job.call, job.tilings.longest_side()
    tokens = max(sides, _INNER_TILES * max(tiling.inner for tiling in job.tilings if tiling is not None))
    tokens += 0 if job.variant.whole else 11
    bounds = [0, tokens] if call.segments is None else [0, 5, tokens]

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def operand(role: Role, like: Tensor, table_columns: int, listed: bool) -> Tensor:
        if role.per == "head":  # smooth, since rounding decides on which side of a knot a distance falls
            return (3 * torch.linspace(0, 1, like.shape[1], dtype=torch.float32) + normal(_HEADS, 1)).sin()
        if role.per == "whole":
            return like.cpu()
        if role.per != "pair":
            values = normal(1, _HEADS if role.heads else 1, tokens, like.shape[3])
            values = (values / like.shape[3] ** 0.5).to(like.dtype)
            return values + 1e5 if like.dtype == torch.float64 else values  # where float32 alone would fail
        leading = (1, _HEADS) if role.heads else like.shape[:2]
        broadcast = [size == 1 and call.segments is None and not listed for size in like.shape[2:]]
        values = normal(*leading, *(1 if shared else tokens for shared in broadcast))
        values = values.mT if like.stride(3) != 1 and values.shape[2] == values.shape[3] else values
        if like.is_floating_point():
            return values.to(like.dtype)
        if like.dtype == torch.bool:
            return values > -1
        return (values.sigmoid() * (table_columns - 1)).round().to(like.dtype)

    def excerpt(role: Role, like: Tensor) -> Tensor:
        """Random numbers would break what has been proved of a formula's operands."""
        like, heads = like.detach(), torch.arange(_HEADS, device=like.device)
        if role.per == "head":
            return like[heads % len(like)].cpu()
        own = torch.arange(tokens, device=like.device) % like.shape[2]
        return like[:1, :, own][:, heads % like.shape[1]].cpu()

    def term_like(term: Term) -> Term:
        roles = term.kind._roles
        if term.kind._has_program():
            return term._replace(
                operands={name: excerpt(roles[name], x) for name, x in term.operands.items()}
            )
        columns = max(
            (x.shape[1] for name, x in term.operands.items() if roles[name].per == "head"), default=1
        )
        numbers = {
            name: term.numbers[name] if own is bool else term.kind._typical_numbers.get(name, own(2.5))
            for name, own in term.kind._number_types.items()
        }
        samples = term.kind._samples(term, bounds, generator)
        return Term(
            term.kind,
            {
                name: samples[name]
                if name in samples
                else operand(roles[name], x, columns, numbers.get("listed", False))
                for name, x in term.operands.items()
            },
            numbers,
        )

    query, key, value = (normal(1, _HEADS, tokens, x.shape[3]).to(x.dtype) for x in call[:3])
    masses = normal(1, tokens).sigmoid() * (torch.arange(tokens) % 7 != 3)
    return call._replace(
        query=query,
        key=key,
        value=value,
        terms=tuple(map(term_like, call.terms)),
        scale=query.shape[3] ** -0.5,
        dropout=0.0,  # with a seed, the kernels still draw their mask, which then keeps every pair
        seed=None if call.seed is None else torch.tensor([1]),
        log_mass=None if call.log_mass is None else masses.log(),
        row_weight=None if call.row_weight is None else masses,
        segments=None if call.segments is None else torch.tensor(bounds),
        first_row=0,
        row_segments=None,
        lse=False,
        band=None,
        plans=None,
    )


def _converted(call: Call, convert: Callable[[Tensor], Tensor]) -> Call:
    terms = tuple(
        term._replace(operands={name: convert(x) for name, x in term.operands.items()}) for term in call.terms
    )
    names = ("query", "key", "value", "seed", "log_mass", "row_weight")
    tensors = {name: convert(getattr(call, name)) for name in names if getattr(call, name) is not None}
    return call._replace(terms=terms, **tensors)  # type: ignore[arg-type]


def _by_reference(call: Call, generator: torch.Generator) -> tuple[dict[Address, Tensor], Tensor]:
    """The output and the gradients in float64, and the upstream gradient that those are for."""
    exact = _converted(call, lambda x: x.to(torch.float64, copy=True) if x.is_floating_point() else x)
    addresses = list(dict.fromkeys(["query", *call.trained]))
    leaves = [exact.at(address)[1].requires_grad_() for address in addresses]
    output = reference.attend(exact)
    upstream = (
        torch.randn(output.shape, generator=generator, dtype=torch.float32).to(call.query.dtype).float()
    )
    of_leaves = torch.autograd.grad(output, leaves, upstream.double(), materialize_grads=True)
    return {"output": output.detach(), **dict(zip(addresses, of_leaves, strict=True))}, upstream


def _by_kernels(like: Job, call: Call, upstream: Tensor) -> list[tuple[Address, Tensor]]:
    call = _converted(call, lambda x: x.to(like.call.query.device))
    calls = [call] if like.call.plans is None else with_sample_plans(call, like.call.plans)
    job, *others = (
        pack(own, like.chip, like.tilings, like.variant.whole, like.variant.precision) for own in calls
    )
    results: list[tuple[Address, Tensor]] = []
    for splits in (2, 1):
        state, pooled = passes.allocate(call)
        outputs.forward(job._replace(splits=splits), state, pooled)
        results.append(("output", cast(Softmax, state).output if pooled is None else pooled))
    into = {
        address: torch.zeros_like(call.at(address)[1], dtype=torch.float32).contiguous()
        for address in call.trained
    }
    if into and state is not None:
        for own in (job, *others):
            gradients.backward(own._replace(splits=1), state, upstream.to(call.query.device), into)
    return [*results, *into.items()]
