"""From a rank's arguments to the call over all tokens, and from its rows back to what the caller gets."""

from typing import Any

import torch
from torch import Tensor

from sizegen._attention import arguments, backends, pooling
from sizegen._attention.prepared import prepare
from sizegen._attention.shares.fingerprints import fingerprint
from sizegen._attention.shares.whole import Whole
from sizegen._bias import flatten_batch


class Features:
    """A rank's query, key and value, checked and broadcast."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> None:
        self.tensors = arguments.features(query, key, value, options.get("enable_gqa", False))
        self.has_heads = query.dim() > 2 or key.dim() > 2 or value.dim() > 2

    def lengths(self) -> tuple[int, int]:
        return self.tensors[0].shape[-2], self.tensors[1].shape[-2]

    def described(self) -> dict[str, str]:
        """What must not differ between ranks."""
        facts = {"the dtype": str(self.tensors[0].dtype)}
        for name, tensor in zip(("query", "key", "value"), self.tensors, strict=True):
            sizes = (*tensor.shape[:-2], "n", tensor.shape[-1])[0 if self.has_heads else 1 :]
            facts[f"{name}'s shape"] = f"({', '.join(map(str, sizes))})"
            facts[f"whether {name} needs a gradient"] = str(torch.is_grad_enabled() and tensor.requires_grad)
        return facts


class Problem:
    """One rank's view of a call."""

    def __init__(
        self, features: Features, rows: slice, keys: slice, totals: tuple[int, int], options: dict[str, Any]
    ) -> None:
        """`rows` and `keys` are its own among the `totals`."""
        query, key, value = features.tensors
        self.rows, self.keys, self.options = rows, keys, options
        self.batch, self.has_heads, self.dtype = tuple(query.shape[:-3]), features.has_heads, query.dtype
        backend = backends.choose(options.get("backend", "auto"), query, value)
        scale = query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
        stand_ins = [
            tensor.new_zeros(()).expand(*tensor.shape[:-2], tokens, 1)
            for tensor, tokens in zip(features.tensors, (*totals, totals[1]), strict=True)
        ]
        request = arguments.Request(*stand_ins, **options | {"backend": backend, "scale": scale})  # type: ignore[arg-type]
        prepared = prepare(*arguments.normalised(request))
        call, self.masses, self.row_masses = prepared.call, prepared.masses, prepared.row_masses
        if prepared.functions is not None:
            prepared.functions.warn()
        seed = torch.randint(2**62, (1,), device=query.device) if call.dropout else None
        call = call._replace(pool=False, seed=seed)
        self.whole, self.scale = Whole(call, prepared.unfused, backend, prepared.functions), float(scale)
        self.pool: str | None = options.get("pool")

        query, key, value = (flatten_batch(tensor, self.batch, 3) for tensor in (query, key, value))
        if call.log_mass is not None:  # a hidden NaN would spoil a product
            real = call.log_mass[:, None, keys, None] > -torch.inf
            key, value = key.where(real, 0), value.where(real, 0)
        if call.row_weight is not None:
            query = query.where(call.row_weight[:, None, rows, None] > 0, 0)
        self.value_size = value.shape[3]
        if self.value_size == 0:  # the kernels take no empty call
            value = torch.nn.functional.pad(value, (0, 1))
        self.features = query, key, value

        self.row_weight = None  # in the pooled sum
        if self.pool is not None and self.row_masses is not None:
            relative, ones = self.row_masses.relative, self.row_masses.ones
            self.row_weight = relative if ones is None else relative * ones

    def described(self) -> dict[str, str]:
        """What must not differ between ranks, besides the biases."""
        call, options = self.whole.call, self.options
        settings = {
            "backend": self.whole.backend,
            "dropout_p": float(options.get("dropout_p", 0)),
            "is_causal": bool(options.get("is_causal")),
            "pool": self.pool,
            "return_lse": call.lse,
            "scale": self.scale,
        }
        for name in ("ptr", "key_ptr", "weights", "key_weights"):
            given = options.get(name)
            settings[name] = (
                None if given is None else f"a tensor with the fingerprint {fingerprint([given])}"
            )
        return {name: str(setting) for name, setting in settings.items()}

    def summed(self, output: Tensor, row_weight: Tensor | None) -> Tensor:
        """This rank's part of the pooled sum, from its rows."""
        output, ptr = self._unflattened(output), self.options.get("ptr")
        if row_weight is not None:
            output = output * row_weight[..., None, self.rows, None]
        own = None if ptr is None else ptr.clamp(self.rows.start, self.rows.stop)
        return pooling.of_rows(output, "sum", None, own)

    def returned(self, output: Tensor, lse: Tensor) -> Any:
        """`output` holds this rank's rows, or else the sum of all ranks' `summed`."""
        ptr, tokens, masses = self.options.get("ptr"), self.whole.call.query.shape[2], self.row_masses
        if self.pool is None:
            output = self._unflattened(output)
        else:
            if masses is not None and self.row_weight is not None and self.row_weight.requires_grad:
                total = pooling.of_rows(self.row_weight[..., None, :, None], "sum", None, ptr)
                masses = masses._replace(total=total[..., 0, 0])
            output = pooling.of_sum(output, self.pool, masses, ptr, tokens)
        output = output[..., : self.value_size].to(self.dtype)
        if self.options.get("dropout_p") == 1:
            output = output * 0
        if not self.has_heads:
            output = output.squeeze(-3 if self.pool is None else -2)
        if not self.whole.call.lse:
            return output
        lse = self._unflattened(lse)
        if self.masses is not None:
            lse = lse + self.masses.in_lse(lse.new_zeros(tokens), ptr)[..., self.rows]
        return output, lse if self.has_heads else lse.squeeze(-2)

    def _unflattened(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(*self.batch, *tensor.shape[1:])
