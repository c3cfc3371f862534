"""From a SOURCE, a built-in domain's name or a file, to a domain."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sizegen import io
from sizegen._paths import user_path
from sizegen.domains._base import Domain
from sizegen.domains._graphons import BlockModel, Graphon
from sizegen.domains._large_graph import LargeGraph
from sizegen.domains._points import MeshSurface, PointSet
from sizegen.domains._surfaces import Sphere, Torus


def _constant(x: Tensor, y: Tensor) -> Tensor:
    return torch.full_like(x, 0.5)


def _smooth(x: Tensor, y: Tensor) -> Tensor:
    return 0.1 + 0.8 * torch.exp(-((x - y) ** 2) / 0.08)


_SHAPES: dict[str, Callable[[], Domain]] = {"torus": Torus, "sphere": Sphere}
_GRAPHONS: dict[str, Callable[[float], Domain]] = {
    "smooth": lambda alpha: Graphon(_smooth, alpha=alpha, peak=0.9, name="smooth"),
    "blocks": lambda alpha: BlockModel([[0.8, 0.1], [0.1, 0.4]], [0.3, 0.7], alpha=alpha),
    "constant": lambda alpha: Graphon(_constant, alpha=alpha, peak=0.5, name="constant"),
}


def load(
    source: Domain | str | os.PathLike[str],
    *,
    alpha: float | None = None,
    kind: str | None = None,
    directed: bool = False,
    header: bool | None = None,
    weighted: bool = True,
    columns: Sequence[str | int] | str | int | None = None,
    key: str | None = None,
) -> Domain:
    """A built-in domain by name, or the mesh, point cloud or graph in a file. A `Domain` passes through.

    Surfaces are "torus" and "sphere". Graphons are "smooth", "blocks" and "constant", with sparsity
    exponent `alpha` (default 1). The other arguments go to `sizegen.io.read`.
    """
    if alpha is not None and source not in _GRAPHONS:
        raise ValueError(f"alpha applies only to the built-in graphons: {', '.join(_GRAPHONS)}")
    if not isinstance(source, Domain) and source not in _SHAPES and source not in _GRAPHONS:
        flags = {"kind": kind, "directed": directed, "header": header, "weighted": weighted}
        return _read(user_path("source", source), **flags, columns=columns, key=key)
    if columns is not None or key is not None:
        raise ValueError("columns and key apply only to files")
    if kind is not None or directed or header is not None or not weighted:
        raise ValueError("kind, directed, header and weighted apply only to files")
    if isinstance(source, Domain):
        return source
    name = os.fspath(source)
    return _SHAPES[name]() if name in _SHAPES else _GRAPHONS[name](1.0 if alpha is None else alpha)


def _read(path: Path, **options: Any) -> Domain:
    if not path.exists():
        raise io.FileError(f"{path}: no such file or built-in domain ({', '.join([*_SHAPES, *_GRAPHONS])})")
    content = io.read(path, **options)
    domain: Domain
    if isinstance(content, io.Mesh):
        domain = MeshSurface(content.vertices, content.faces, name=path.name)
    elif isinstance(content, io.PointCloud):
        domain = PointSet(content.points, name=path.name)
    elif isinstance(content, io.GraphFile):
        domain = LargeGraph(content.graph, name=path.name)
    else:
        raise io.FileError(
            f"{path}: a domain is one mesh, point cloud or graph; a TU data set suits transfer, as does OGB's"
        )
    domain.notes = content.notes
    return domain
