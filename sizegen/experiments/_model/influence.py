"""The constant of the central limit theorem for the one-layer model, from each token's influence.

With masses w, the model pools z = sum_i w_i a_i, where a_i = sum_j P_ij x_j. Raising w_j, as a query and
as a key, moves z along psi_j = (a_j - z) + sum_i w_i P_ij (x_j - a_i) / w_j. A sample of n tokens then errs
by the mean of n draws of J psi, where J is the Jacobian of the rest of the model.
"""

import torch
from torch.nn import functional

from sizegen._attention import attention
from sizegen.domains import Tokens
from sizegen.experiments._model.transformer import CappedTransformer


def sigma(model: CappedTransformer, rule: Tokens) -> float:
    """The limit of sqrt(n) times the RMS error on independent tokens. The encoding must be exact."""
    [query], [key], [value], [parameters] = model.queries, model.keys, model.values, model.biases
    features = rule.features
    masses = features.new_full((len(rule),), 1 / len(rule)) if rule.weights is None else rule.weights
    with torch.no_grad():
        queries, bias = features @ query.T @ key, model.encoding.bias(rule, parameters.detach()[None])
    with torch.enable_grad():
        # The gradient of the values applies P's transpose, here to w_i (a_i, 1).
        values = functional.pad(features, (0, 1), value=1.0).requires_grad_()
        options = {"scale": 1.0, "bias": bias, "weights": rule.weights, "backend": model.backend}
        rows = attention(queries[None], features[None], values[None], **options)[0]  # type: ignore[arg-type]
        [received] = torch.autograd.grad(rows, values, masses[:, None] * rows.detach())
    with torch.no_grad():
        masses, attended = masses.double(), rows[:, :-1].double()
        received = (received / masses[:, None]).where(masses[:, None] > 0, 0)
        pooled = masses @ attended
        influence = attended - pooled + received[:, -1:] * features - received[:, :-1]
        inner = model.hidden.double() @ value.double()
        jacobian = model.output.double() * (inner @ pooled > 0) @ inner
        return float((masses @ (influence @ jacobian.T).square().sum(1)).sqrt())
