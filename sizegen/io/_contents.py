"""What a file can hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    from sizegen._graph import Graph


@dataclass(frozen=True, eq=False)
class Mesh:
    """A surface: float64 `vertices` (V, 3) in file order, int64 `faces` (F, 3), and their total `area`.

    No two faces have the same three corner positions. `notes` say what was dropped or assumed.
    """

    vertices: NDArray[np.float64]
    faces: NDArray[np.int64]
    area: float
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class PointCloud:
    """Finite float64 `points` (n, c), in file order, and `notes` on how they were read."""

    points: NDArray[np.float64]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class GraphFile:
    """A `graph` whose node i the file calls `node_ids[i]`: int64 ids, or an object array of names.

    `notes` say what was dropped or assumed.
    """

    graph: Graph
    node_ids: NDArray[Any]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class GraphCollection:
    """G labelled graphs held as one `graph`, of which graph g has the nodes `ptr[g]:ptr[g + 1]`.

    `labels` (G,) holds int64 classes 0..C-1, and the files call class c `label_values[c]`.
    Graphs that the files give no class all have the label 0.
    `node_labels` are int64 as in the files, (n,) or (n, k); `node_attributes` are float32 (n, a).
    `notes` say what was dropped or assumed.
    """

    graph: Graph
    ptr: Tensor
    labels: Tensor
    label_values: Tensor
    node_labels: Tensor | None = None
    node_attributes: Tensor | None = None
    notes: tuple[str, ...] = ()


Content = Mesh | PointCloud | GraphFile
