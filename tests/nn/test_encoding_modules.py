"""`Grid`, `Edges` and the options of the encodings of points, as modules inside a model."""

import pickle

import pytest
import torch

from sizegen import nn, rpe

HEADS, SIZES = 2, [7, 1, 12]
ALL = slice(0, 12), slice(0, 12)


def crystal(atoms):
    cell = 3 * torch.eye(3) + 0.3 * torch.rand(3, 3)
    return {
        "x": torch.randn(atoms, 3),
        "points": torch.rand(atoms, 3) @ cell,
        "cell": cell[None],
        "types": torch.randint(4, (atoms,)),
        "coords": torch.randint(6, (atoms, 2)),
        "edge_index": torch.randint(atoms, (2, 2 * atoms)),
        "edge_type": torch.randint(3, (2 * atoms,)),
    }


def model():
    encodings = [
        nn.Within(1.2, smooth=True, periodic=True),
        nn.Distance(HEADS, periodic=True),
        nn.Radial(HEADS, 1.2, 5, num_types=4, interpolation="cubic", periodic=True),
        nn.Grid(HEADS, 2, 3),
        nn.Grid(HEADS, 2, (1, 2), joint=True),
        nn.Edges(HEADS, 3),
    ]
    return randomised(nn.Transformer(3, 8, 1, num_heads=HEADS, depth=1, encodings=encodings))


def randomised(module):
    for name, parameter in module.named_parameters():
        if "encodings" in name or "." not in name:
            assert not parameter.any()
            torch.nn.init.normal_(parameter)
    return module


def alone(network, own):
    return network(**own | {"cell": own["cell"][0]})


def batched(crystals):
    ptr = torch.tensor([0, *(len(own["x"]) for own in crystals)]).cumsum(0)
    inputs = {
        name: torch.cat([own[name] for own in crystals]) for name in crystals[0] if name != "edge_index"
    }
    edges = [own["edge_index"] + first for own, first in zip(crystals, ptr, strict=False)]
    return inputs | {"edge_index": torch.cat(edges, 1), "ptr": ptr}


def test_a_ragged_batch_is_its_crystals_one_by_one():
    network, crystals = model(), [crystal(atoms) for atoms in SIZES]
    outputs = network(**batched(crystals)), torch.stack([alone(network, own) for own in crystals])
    torch.testing.assert_close(*outputs)
    gradients = [torch.autograd.grad(x.square().sum(), list(network.parameters())) for x in outputs]
    torch.testing.assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])


def test_moving_atoms_by_lattice_vectors_changes_nothing():
    network, own = model(), crystal(12)
    moved = own["points"] + torch.randint(-3, 4, (12, 3)).float() @ own["cell"][0] + 0.4
    torch.testing.assert_close(alone(network, own | {"points": moved}), alone(network, own))


def test_a_pyg_batch_supplies_every_input():
    data = pytest.importorskip("torch_geometric.data")
    network, crystals = model(), [crystal(atoms) for atoms in SIZES]
    batch = data.Batch.from_data_list([data.Data(pos=own["points"], **own) for own in crystals])
    assert torch.equal(network(batch), network(**batched(crystals)))


def test_the_model_compiles_to_one_graph():
    network, inputs = model(), batched([crystal(atoms) for atoms in SIZES])
    leaves = [inputs["points"].requires_grad_(), inputs["cell"].requires_grad_(), *network.parameters()]
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(torch.autograd.grad(run(**inputs).sum(), leaves) for run in (compiled, network))
    )
    with pytest.raises(ValueError, match="half the cell's least height"):
        compiled(**inputs | {"cell": inputs["cell"] / 2})


def test_each_module_gives_its_encoding():
    own = crystal(12)
    points, cell, types, coords = (own[name] for name in ("points", "cell", "types", "coords"))
    within, distance, radial, by_axis, joint, edges = model().layers[0].attention.encodings
    typed = {"types": types, "key_types": types.flip(0), "key_points": points + 1, "cell": cell}
    for ours, expected in [
        (within(points, cell=cell), rpe.Within(points, 1.2, smooth=True, cell=cell)),
        (distance(points, cell=cell), rpe.Distance(points, distance.weight, cell=cell)),
        (radial(points, **typed), rpe.Radial(points, radial.table, 1.2, interpolation="cubic", **typed)),
        (by_axis(coords, coords + 1), rpe.Grid(coords, by_axis.table, key_coords=coords + 1)),
        (joint(coords), rpe.Grid(coords, joint.table, joint=True)),
        (
            edges(own["edge_index"], own["edge_type"]),
            rpe.Edges(own["edge_index"], edges.table.T[own["edge_type"]]),
        ),
    ]:
        assert torch.equal(ours.block(*ALL), expected.block(*ALL))
        assert torch.equal(pickle.loads(pickle.dumps(ours)).block(*ALL), expected.block(*ALL))


def test_stored_forms():
    network, own = model(), crystal(12)
    assert torch.equal(alone(pickle.loads(pickle.dumps(network)), own), alone(network, own))
    encodings = network.layers[0].attention.encodings
    assert {name: tuple(x.shape) for name, x in encodings.state_dict().items()} == {
        "1.weight": (2,),
        "2.table": (2, 4, 4, 5),
        "3.table": (2, 2, 7),
        "4.table": (2, 3, 5),
        "5.table": (2, 3),
    }
    assert "num_types=4, interpolation=cubic, periodic=True" in repr(encodings)
    assert repr(nn.Radial(2, 1.0)) == "Radial(num_heads=2, cutoff=1.0, knots=16)"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Grid(2, 2, (1, 2)), ValueError, "the same on every axis"),
        (lambda: nn.Grid(2, 3, (1, 2), joint=True), ValueError, "one for each of the 3 axes"),
        (lambda: nn.Grid(2, 2, -1), ValueError, "max_offset must be at least 0"),
        (lambda: nn.Radial(2, 1.0, num_types=0), ValueError, "num_types must be at least 1"),
        (lambda: nn.Radial(2, 1.0, interpolation="spline"), ValueError, "'linear' or 'cubic'"),
        (lambda: nn.Radial(2, 1.0, num_types=2)(torch.rand(3, 2)), ValueError, "with types"),
        (
            lambda: nn.Distance(2, periodic=True)(torch.rand(3, 2)),
            TypeError,
            "a periodic Distance needs cell=",
        ),
        (
            lambda: nn.Edges(2, 3)(torch.zeros(2, 1).long(), torch.tensor([-1])),
            ValueError,
            "edge_type holds -1",
        ),
        (lambda: nn.Edges(2, 3)(torch.zeros(2, 1).long(), torch.ones(1)), TypeError, "must hold integers"),
    ],
)
def test_bad_settings_and_inputs_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
