"""`state_dict`s and pickles are stored formats. A change that fails here stops saved models from loading."""

import pickle
import pickletools

import pytest

from sizegen import nn


def shapes(module):
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (nn.Distance(2), {"weight": (2,)}),
        (nn.Radial(2, 1.0), {"table": (2, 16)}),
        (nn.LowRank(2, 3), {"weight": (2, 3, 3)}),
        (nn.Offset(2), {"table": (2, 257)}),
        (nn.RandomWalk(2), {"weight": (2, 1)}),
        (nn.ShortestPath(2), {"table": (2, 22)}),
        (
            nn.MultiheadAttention(8, 2),
            {
                "in_proj_weight": (24, 8),
                "in_proj_bias": (24,),
                "out_proj.weight": (8, 8),
                "out_proj.bias": (8,),
            },
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_modules(module, expected):
    assert shapes(module) == expected


@pytest.mark.parametrize("cap", [None, 1.0])
@pytest.mark.parametrize(
    ("rank", "projection"), [(None, {"weight": (8, 8)}), (2, {"left": (8, 2), "right": (2, 8)})]
)
def test_transformer(cap, rank, projection):
    expected = {"embedding.weight": (8, 3), "embedding.bias": (8,)}
    for layer, outputs in [("layers.0", 8), ("layers.1", 5)]:
        for role in ("query", "key", "value", "output"):
            expected |= {f"{layer}.attention.{role}.{name}": shape for name, shape in projection.items()}
        expected |= {
            f"{layer}.attention.encodings.0.weight": (4,),
            f"{layer}.attention.encodings.1.table": (4, 22),
            f"{layer}.mlp.hidden.weight": (16, 8),
            f"{layer}.mlp.hidden.bias": (16,),
            f"{layer}.mlp.output.weight": (outputs, 16),
            f"{layer}.mlp.output.bias": (outputs,),
        }
    model = nn.Transformer(3, 8, 5, encodings=[nn.Distance(4), nn.ShortestPath(4)], cap=cap, rank=rank)
    assert shapes(model) == expected


def names_in_pickle(thing):
    entries = pickletools.genops(pickle.dumps(thing, protocol=2))
    return {name for code, name, _ in entries if code.name == "GLOBAL" and name.startswith("sizegen")}


def test_pickles_name_no_private_module():
    encodings = [nn.Distance(4), nn.Radial(4, 1.0), nn.LowRank(4, 3), nn.RandomWalk(4), nn.ShortestPath(4)]
    encodings += [nn.Grid(4, 2, 3), nn.Edges(4, 3), nn.Within(1.0), nn.Window(2, 2)]
    modules = [nn.Transformer(3, 8, 5, encodings=encodings), nn.MultiheadAttention(8, 2), nn.Offset(4)]
    classes = [*nn.__all__, "_Attention", "_BoundedLinear", "_Layer", "_MLP"]
    assert names_in_pickle(modules) == {f"sizegen.nn {name}" for name in classes}
    assert names_in_pickle(modules[-1]() + modules[-1]()) == {"sizegen.rpe Offset"}
