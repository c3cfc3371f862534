"""The way from a user's request to a checked call, and from that call's result back to the user's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sizegen._attention import arguments, backends, pooling, streaming
from sizegen._attention.arguments import Request
from sizegen._attention.call import Call, KernelFailure, working_dtype
from sizegen._attention.functions import Functions, with_functions
from sizegen._attention.masses import Masses
from sizegen._attention.unfused import Unfused
from sizegen._bias import Layout, flatten_batch
from sizegen.rpe import Window


class Prepared(NamedTuple):
    request: Request
    has_heads: bool
    call: Call
    unfused: list[Unfused]
    backend: str
    functions: Functions | None
    masses: Masses | None
    row_masses: Masses | None  # the same, if they weigh the queries too

    def attend(self) -> Tensor:
        """The call's result."""
        if self.functions is None:
            return self.run(self.call, self.unfused)
        self.functions.warn()
        output = self.run(self.call, self.unfused)
        self.functions.require_no_fault(self.call, self.unfused, self.run)
        return output

    def run(self, call: Call, unfused: list[Unfused]) -> Tensor:
        try:
            return streaming.attend(call, unfused, self.backend)
        except KernelFailure as failure:
            if self.request.backend != "auto":
                raise
            backends.warn_of_reference(str(failure))
            return streaming.attend(call, unfused, "reference")

    def result(self, output: Tensor) -> Any:
        request = self.request
        batch, pool, ptr, dtype = request.query.shape[:-3], request.pool, request.ptr, request.query.dtype
        if len(batch) != 1 and not (self.call.pool and ptr is not None):
            output = output.reshape(*batch, *output.shape[1:])
        if request.return_lse:
            output, lse = output[..., : request.value.shape[-1]].contiguous(), output[..., -1].contiguous()
            lse = lse if self.masses is None else self.masses.in_lse(lse, ptr)
        if pool is not None and self.call.pool:
            output = pooling.of_sum(output, pool, self.row_masses, ptr, request.query.shape[-2])
        elif pool is not None:
            output = pooling.of_rows(output, pool, self.row_masses, ptr)
        if request.dropout_p == 1:
            output = output * 0
        if not self.has_heads:
            output = output.squeeze(-3 if pool is None else -2)
        output = output if output.dtype == dtype else output.to(dtype)
        return (output, lse if self.has_heads else lse.squeeze(-2)) if request.return_lse else output


def prepare(request: Request, has_heads: bool) -> Prepared:
    """Takes what `arguments.normalised` gives."""
    query, key, value = request[:3]
    shape, causal = query.shape, request.is_causal
    batch, queries, keys = tuple(shape[:-3]), shape[-2], key.shape[-2]
    layout = Layout(batch, shape[-3], queries, keys, causal, query.device, working_dtype(query))
    backend = backends.choose(request.backend, query, value)
    segments, row_segments = arguments.segments(request.ptr, request.key_ptr, request.bias, query, layout)
    if segments is not None:
        layout = layout._replace(
            segments=segments if row_segments is None else row_segments, key_segments=segments
        )
    if len(batch) != 1:
        query, key, value = (flatten_batch(tensor, batch, 3) for tensor in (query, key, value))

    masses = row_masses = log_mass = row_weight = real = None
    if request.key_weights is not None:
        masses = arguments.masses("key_weights", request.key_weights, segments, layout)
    elif request.weights is not None:
        masses = arguments.masses("weights", request.weights, segments, layout)
        row_masses = masses if queries == keys else None
    if masses is not None:
        mass, log_mass = flatten_batch(masses.relative, batch, 1), flatten_batch(masses.logarithms, batch, 1)
        real_keys = mass[:, None, :, None] > 0
        real = (None if row_masses is None else real_keys), real_keys
        key, value = key.where(real_keys, 0), value.where(real_keys, 0)  # a hidden NaN would spoil a product
        if row_masses is not None:
            query, row_weight = query.where(real_keys, 0), mass
    if request.return_lse and value.shape[3] == 0:  # the kernels take no empty call
        value = torch.nn.functional.pad(value, (0, 1))

    implied = [] if masses is None else masses.gradient_terms(queries)
    if (
        causal and row_segments is not None
    ):  # unlike the flag, a term keeps its meaning when the call is split
        causal, implied = False, [*implied, Window(None, 0)]
    terms, unfused = arguments.logit_summands(
        request.bias, request.attn_mask, layout, real, segments, row_segments, implied, backend
    )
    dropout = 0.0 if request.dropout_p == 1 else float(request.dropout_p)
    has_seed = dropout > 0 and backend != "reference"
    # The gradient of a row's mass needs that row's output.
    needs_rows = request.return_lse or (row_masses is not None and row_masses.ones is not None)
    call = Call(
        query=query,
        key=key,
        value=value,
        terms=tuple(terms),
        scale=shape[-1] ** -0.5 if request.scale is None else request.scale,
        causal=causal,
        pool=request.pool is not None and not needs_rows,
        dropout=dropout,
        seed=torch.randint(2**62, (1,), device=query.device) if has_seed else None,
        log_mass=log_mass,
        row_weight=row_weight,
        segments=segments,
        row_segments=row_segments,
        lse=bool(request.return_lse),
    )
    functions = None
    if request.score_mod is not None or request.mask_mod is not None:
        given = {
            name: own for name in ("score_mod", "mask_mod") if (own := getattr(request, name)) is not None
        }
        call, functions = with_functions(call, given, real or (None, None), backend != "reference")
        unfused += functions.replayed
    return Prepared(request, has_heads, call, unfused, backend, functions, masses, row_masses)
