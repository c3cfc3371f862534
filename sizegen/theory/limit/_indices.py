"""The margins of a limit transformer, and the training lengths that follow from them and its norms."""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor

from sizegen._checks import require_positive
from sizegen.theory.limit._model import Layer, LimitTransformer

_TIE = 1e-12  # closer logits differ only by float64 rounding


class ScalingIndex(NamedTuple):
    """The `log10` of a bound's `formula`, with its hidden constant set to 1.

    It certifies no length. It compares models, unless its formula says that it ignores them.
    """

    log10: float
    formula: str

    def __str__(self) -> str:
        return f"10^{self.log10:.1f}, from {self.formula}: a scaling index, not a certified length"


def logit_margin(model: LimitTransformer) -> float:
    """The least positive gap between logits that one query of a one-layer model can meet; inf if all tie."""
    near, far = attainable_logits(model)
    return _least_positive(torch.cat([near.flatten(3), far.flatten(3)], -1).sort().values.diff())


def hardmax_length(model: LimitTransformer) -> float:
    """2^(precision / logit margin). From this length on, attention is uniform on the largest logits."""
    bits = _hardmax_bits(model)
    return 2.0**bits if bits < 1024 else math.inf


def positional_margin(model: LimitTransformer) -> float:
    """The least gap, over first-layer heads, between the two largest of a head's bias values and 1."""
    values = torch.nn.functional.pad(_layers(model)[0].bias.detach().double(), (0, 1), value=1.0)
    return _least_positive(values.amax(1, keepdim=True) - values)


def scaling_index(model: LimitTransformer, error: float, *, dirichlet: float | None = None) -> ScalingIndex:
    """How the training length that gives about `error` at all lengths scales for this model.

    The paper covers one layer at finite precision and two layers at infinite precision. The constants L and C
    are this project's own. For one layer, `dirichlet` is the least concentration of a Dirichlet prior on token
    frequencies; the index is then for an average error of about sqrt(`error`). That form's dependence on the
    model is not known here, so it is the same for every model: it compares errors and priors, not models.
    """
    require_positive("error", error)
    layers = _layers(model)
    if (len(layers), model.precision is None) not in ((1, False), (2, True)):
        raise ValueError("there are bounds for one layer at finite precision, and two at infinite precision")
    if dirichlet is not None:
        require_positive("dirichlet", dirichlet)
        if len(layers) == 2:
            raise ValueError("the average over Dirichlet frequencies is for one layer")
        formula = "eps^(-2 - 2/alpha_0), which ignores the model and is the same for every one"
        return ScalingIndex(-(2 + 2 / dirichlet) * math.log10(error), formula)

    radius = float(_inputs(model).norm(dim=-1).max())
    # Bounds the output's change by the 1-norm of a change in one layer's attention weights.
    lipschitz = radius * _norm(model.readout.weight) * math.prod(map(_gain, layers))
    ratio = math.log10(lipschitz / error) if lipschitz else -math.inf
    if len(layers) == 1:
        counts = model.period**7 * model.vocabulary**6 * max(model.window, 1) ** 2
        exponent = max(_hardmax_bits(model) * math.log10(2), 2 * ratio + math.log10(counts))
        return ScalingIndex(exponent, "max(2^(p/gamma), L^2 Delta^7 |Sigma|^6 tau^2 / eps^2)")
    first, second = (max(map(_norm, layer.query_key)) * radius**2 for layer in layers)
    ratio += 2 * first / math.log(10) + math.log10(1 + second * _gain(layers[0]) ** 2)
    return ScalingIndex(max(0, ratio) * max(1 / positional_margin(model), 3), "(C / eps)^max(1/gamma, 3)")


def attainable_logits(model: LimitTransformer) -> tuple[Tensor, Tensor]:
    """Logits by head, query residue and query token; then by distance (near) or residue (far), and key token."""
    if len(model.layers) != 1:
        raise ValueError(f"this needs a model of one layer, not {len(model.layers)}")
    layer, inputs = _layers(model)[0], _inputs(model)
    far = torch.einsum("rsd,hde,qte->hrsqt", inputs, layer.query_key.detach().cpu().double(), inputs)
    key_residue = (torch.arange(model.period)[:, None] - torch.arange(model.window + 1)) % model.period
    near = far.take_along_dim(key_residue[None, :, None, :, None], 3)
    return near + layer.bias.detach().cpu().double()[:, None, None, :, None], far


def is_tie(gap: Tensor) -> Tensor:
    return gap <= _TIE


def _hardmax_bits(model: LimitTransformer) -> float:
    if model.precision is None:
        raise ValueError("attention becomes a hardmax only at finite precision; set the model's precision")
    return model.precision / logit_margin(model)


def _least_positive(gaps: Tensor) -> float:
    return float(gaps.masked_fill(is_tie(gaps), math.inf).min())


def _layers(model: LimitTransformer) -> list[Layer]:
    return cast(list[Layer], list(model.layers))


def _inputs(model: LimitTransformer) -> Tensor:
    return model.position.detach().cpu().double()[:, None] + model.embedding.detach().cpu().double()


def _gain(layer: Layer) -> float:
    return (1 + sum(map(_norm, layer.value))) * (
        1 + _norm(layer.expand.weight) * _norm(layer.contract.weight)
    )


def _norm(matrix: Tensor) -> float:
    return float(torch.linalg.matrix_norm(matrix.detach().cpu().double(), 2))
