"""Labels each point of a scene as part of a sphere, a tube or a plate, training on whole clouds of 100,000 points.

A point's only feature is its normal. Every object is turned at random, so one normal says nothing of the shape:
the label is in how the normals of its neighbours differ from it. Usage: point_cloud_segmentation.py [POINTS]
"""

import sys

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import sizegen

POINTS = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
POINTS_PER_OBJECT = 250
RADIUS = 1.0  # holds about 64 points
NORMAL_AXES = torch.tensor([[1.0, 1, 1], [1, 1, 0], [1, 0, 0]])  # of a sphere, a tube, and two facing plates


def random_scene():
    """Points, normals and labels, in random order. A few of the objects cut through each other."""
    objects = -(-POINTS // POINTS_PER_OBJECT)
    labels = torch.randperm(objects) % 3
    rays, axes = normalize(torch.randn(objects, POINTS_PER_OBJECT, 3), dim=-1), NORMAL_AXES[labels, None]
    normals = normalize(rays * axes, dim=-1)
    turns = torch.linalg.qr(torch.randn(objects, 3, 3)).Q * torch.randn(objects, 3, 1).sign()
    points = (normals + rays * (1 - axes)) @ turns + 8 * objects ** (1 / 3) * torch.rand(objects, 1, 3)
    order = torch.randperm(POINTS)
    return (
        points.flatten(0, 1)[order],
        (normals @ turns).flatten(0, 1)[order],
        labels[order // POINTS_PER_OBJECT],
    )


torch.manual_seed(0)
encodings = [sizegen.nn.Within(RADIUS), sizegen.nn.Distance(2)]
model = sizegen.nn.Transformer(3, 32, 3, depth=2, num_heads=2, encodings=encodings, pool=None)
baseline = nn.Sequential(nn.Linear(3, 32), nn.GELU(), nn.Linear(32, 3))  # sees no neighbours
optimiser = torch.optim.Adam([*model.parameters(), *baseline.parameters()])
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, steps := 150)

for step in range(steps):
    points, normals, labels = random_scene()
    loss = cross_entropy(model(normals, points=points), labels)
    optimiser.zero_grad()
    (loss + cross_entropy(baseline(normals), labels)).backward()
    optimiser.step()
    schedule.step()
    if step % 25 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

with torch.inference_mode():
    points, normals, labels = random_scene()
    for name, logits in [("with", model(normals, points=points)), ("without", baseline(normals))]:
        print(f"accuracy {name} neighbours: {(logits.argmax(-1) == labels).float().mean():.2f}")
