"""Learns the energy and the forces of a periodic Lennard-Jones mixture from cells of 125 atoms, and tests on 8,000.

Forces are the energy's gradient, so a loss on them needs a second derivative of attention. Lengths and energies are
in units of the first species' diameter and well depth. Usage: lennard_jones.py [STEPS [ATOMS_ALONG_A_TEST_CELL]]
"""

import sys

import torch
from scipy.spatial import KDTree
from torch import nn

import sizegen
from sizegen import rpe

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
SMALL, LARGE = 5, int(sys.argv[2]) if len(sys.argv) > 2 else 20  # atoms along a cell's edge
CUTOFF, HEADS, KNOTS = 2.5, 4, 8
DIAMETERS, DEPTHS = torch.tensor([[1.0, 0.95], [0.95, 0.9]]), torch.tensor([[1.0, 1.2], [1.2, 0.5]])


def random_crystal(along):
    """Two species on a shaken cubic lattice, with a random density and mixture."""
    spacing = 1.1 + 0.15 * torch.rand(())
    sites = torch.cartesian_prod(*[torch.arange(along) + 0.5] * 3)
    points = spacing * sites + 0.2 * (torch.rand_like(sites) - 0.5)
    return (
        points,
        (torch.rand(len(sites)) < 0.2 + 0.6 * torch.rand(())).long(),
        along * spacing * torch.eye(3),
    )


def lennard_jones(points, types, cell):
    """The truth, from a list of pairs. It is shifted, so that a pair's energy is 0 at the cutoff."""
    side = cell[0, 0].item()
    i, j = torch.from_numpy(
        KDTree(points.detach(), boxsize=side).query_pairs(CUTOFF, output_type="ndarray")
    ).T
    apart = ((points[i] - points[j] + side / 2) % side - side / 2).norm(dim=1)
    inside, at_cutoff = ((DIAMETERS[types[i], types[j]] / r) ** 6 for r in (apart, CUTOFF))
    return (4 * DEPTHS[types[i], types[j]] * (inside * (inside - 1) - at_cutoff * (at_cutoff - 1))).sum()


class Potential(nn.Module):
    """Attention averages over an atom's neighbours. Times `exp(lse)`, it sums over them, as an energy does."""

    def __init__(self):
        super().__init__()
        features = 0.1 * torch.randn(3, HEADS, 2, 4)  # each species' query, key and value
        features[2, ::2], features[2, 1::2] = 0.1, -0.1  # half the heads start to repel, and half to attract
        self.features = nn.Parameter(features)
        self.table = nn.Parameter(torch.zeros(HEADS, 2, 2, KNOTS))

    def forward(self, points, types, cell):
        bias = rpe.Within(points, CUTOFF, smooth=True, cell=cell)
        bias += rpe.Radial(points, self.table, CUTOFF, cell=cell, types=types, interpolation="cubic")
        averages, lse = sizegen.attention(*self.features[:, :, types], bias=bias, return_lse=True)
        return (averages * lse.exp()[..., None]).sum()


def energy_and_forces(potential, points, types, cell, training=False):
    """The energy is that of one atom, on average."""
    points = points.detach().requires_grad_()
    energy = potential(points, types, cell)
    (gradient,) = torch.autograd.grad(energy, points, create_graph=training)
    return (energy if training else energy.detach()) / len(points), -gradient


def errors(crystal, training=False):
    """The squared errors of the energy and of a force's component, and the true component's mean square."""
    energy, forces = energy_and_forces(model, *crystal, training)
    true_energy, true_forces = energy_and_forces(lennard_jones, *crystal)
    squares = (energy - true_energy).square(), (forces - true_forces).square(), true_forces.square()
    return torch.stack([x.mean() for x in squares])


torch.manual_seed(0)
model = Potential()
optimiser = torch.optim.Adam([{"params": [model.table]}, {"params": [model.features]}], betas=(0.9, 0.9))
schedule = torch.optim.lr_scheduler.OneCycleLR(
    optimiser, [0.2, 0.02], STEPS, pct_start=0.1, cycle_momentum=False
)

for step in range(STEPS):
    of_energy, of_forces, _ = errors(random_crystal(SMALL), training=True)
    optimiser.zero_grad()
    (loss := of_energy.sqrt() + of_forces.sqrt()).backward()
    optimiser.step()
    schedule.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

for along in (SMALL, LARGE):
    of_energy, of_forces, forces = (
        torch.stack([errors(random_crystal(along)) for _ in range(8)]).mean(0).sqrt()
    )
    print(f"error of the energy per atom on {along**3} atoms: {of_energy:.4f}")
    print(f"relative error of the forces on {along**3} atoms: {of_forces / forces:.4f}")
