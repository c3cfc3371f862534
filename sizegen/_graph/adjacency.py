"""A graph's compressed rows, and how they are built from checked edges, on the edges' own device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Adjacency(NamedTuple):
    """Never changed once built. Node u's edges are entries `starts[u]` to `starts[u + 1]`, in rising nodes.

    Where every edge goes both ways, the `in_` starts and nodes are the `out_` tensors themselves.
    """

    out_starts: Tensor  # (n + 1,) int64
    out_nodes: Tensor  # int32
    out_probability: Tensor  # float32: P[u, v] for each edge from u to v
    in_starts: Tensor
    in_nodes: Tensor
    in_probability: Tensor  # the same values, in the order of `in_nodes`
    weight: Tensor  # float64, in the order of `out_nodes`; empty if unweighted
    component: Tensor  # (n,) int32, the lowest node of each one's component; empty unless edges go both ways

    @property
    def num_nodes(self) -> int:
        return len(self.out_starts) - 1

    @property
    def device(self) -> torch.device:
        return self.out_starts.device

    def to(self, device: torch.device) -> "Adjacency":
        return self._map(lambda tensor: tensor.to(device))

    def trainable(self) -> "Adjacency":
        """The same memory, in tensors that autograd may save though they were made in inference mode."""

        # Not a copy: torch.load fills the storages of its older format only after it has unpickled everything.
        def ordinary(tensor: Tensor) -> Tensor:
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.new_empty(0).set_(tensor.untyped_storage(), *layout)

        with torch.inference_mode(False):
            return self._map(lambda tensor: ordinary(tensor) if tensor.is_inference() else tensor)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Adjacency":
        distinct = {id(tensor): tensor for tensor in self}
        mapped = {key: function(tensor) for key, tensor in distinct.items()}
        return Adjacency(*(mapped[id(tensor)] for tensor in self))


def build_adjacency(edge_index: Tensor, num_nodes: int, weight: Tensor | None, directed: bool) -> Adjacency:
    # An edge is one int64 key, its tail in the high half, so sorting the keys orders the compressed rows.
    keys = _pack(edge_index[0], edge_index[1])
    if not directed:
        keys = torch.cat([keys, _pack(edge_index[1], edge_index[0])])
        weight = None if weight is None else weight.repeat(2)
    keys, weight = _distinct(keys, weight)
    starts, tails, heads = _unpack(keys, num_nodes)

    in_starts, in_nodes = starts, heads
    if directed:
        reversed_keys = _sorted(_pack(heads, tails))
        if not torch.equal(reversed_keys, keys):
            in_starts, _, in_nodes = _unpack(reversed_keys, num_nodes)
    del keys

    if weight is None:
        inverse_degree = starts.diff().double().reciprocal().float()
        probability = inverse_degree.index_select(0, tails)
        in_probability = inverse_degree.index_select(0, in_nodes)
        weight = starts.new_empty(0, dtype=torch.float64)
    else:
        probability = transition_probabilities(starts, weight).float()
        in_probability = probability.index_select(0, heads.argsort(stable=True))
    component = _components(starts, tails, heads) if in_nodes is heads else heads.new_empty(0)
    return Adjacency(starts, heads, probability, in_starts, in_nodes, in_probability, weight, component)


def transition_probabilities(starts: Tensor, weight: Tensor) -> Tensor:
    """Each weight over its row's sum; zero in a row whose weights are all zero."""
    if not len(weight):
        return weight

    rows = torch.repeat_interleave(starts.diff(), output_size=len(weight))

    def per_row(values: Tensor, reduction: str) -> Tensor:
        # Unlike index_add, this sums in a fixed order on a GPU.
        reduced = torch.segment_reduce(values, reduction, offsets=starts, unsafe=True)
        return reduced.where(reduced > 0, 1).index_select(0, rows)

    relative = weight / per_row(weight, "max")  # so that no sum overflows
    return relative.div_(per_row(relative, "sum"))


def edges_from(adjacency: Adjacency, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """For each edge that leaves these nodes: its tail's place in `nodes`, and its own in `out_nodes`."""
    first = adjacency.out_starts[nodes]
    degree = adjacency.out_starts[nodes + 1] - first
    place = torch.repeat_interleave(degree)
    return place, (first - degree.cumsum(0) + degree)[place] + torch.arange(len(place), device=place.device)


def repeated_edge(edge_index: Tensor) -> tuple[int, int] | None:
    """An edge that is listed twice in the same direction, if there is one."""
    keys = _sorted(_pack(edge_index[0], edge_index[1]))
    repeats = keys[1:][keys[1:] == keys[:-1]]
    return divmod(int(repeats[0]), 1 << 32) if len(repeats) else None


def _pack(tails: Tensor, heads: Tensor) -> Tensor:
    return (tails.long() << 32).bitwise_or_(heads)


def _unpack(keys: Tensor, num_nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    starts = torch.searchsorted(keys, torch.arange(num_nodes + 1, device=keys.device) << 32)
    # The high halves, without a shifted copy. Every supported device is little-endian.
    return starts, keys.view(torch.int32)[1::2].contiguous(), keys.int()


def _sorted(keys: Tensor) -> Tensor:
    """May reuse `keys`."""
    if keys.device.type != "cpu":
        return keys.sort().values
    keys.numpy().sort()  # several times faster than torch's, and in place
    return keys


def _distinct(keys: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if weight is None:
        return _sorted(keys).unique_consecutive(), None
    keys, order = keys.sort(stable=True)
    weight = weight.index_select(0, order)
    repeated = keys[1:] == keys[:-1]
    if not repeated.any():
        return keys, weight
    conflicts = (repeated & (weight[1:] != weight[:-1])).nonzero()
    if len(conflicts):
        at = int(conflicts[0])
        tail, head = divmod(int(keys[at]), 1 << 32)
        raise ValueError(
            f"edge ({tail}, {head}) is given with different weights, {float(weight[at])} and "
            f"{float(weight[at + 1])}. Combine repeats first: Graph.from_scipy(scipy.sparse.coo_array("
            "(weight, edge_index), shape=(n, n))) sums them. If the two directions differ, pass directed=True"
        )
    first = torch.cat([repeated.new_ones(1), ~repeated]).nonzero()[:, 0]
    return keys.index_select(0, first), weight.index_select(0, first)


def _components(starts: Tensor, tails: Tensor, heads: Tensor) -> Tensor:
    """Two edges of each node already join most of the largest component, whose other edges are then skipped."""
    label = torch.arange(len(starts) - 1, dtype=torch.int32, device=starts.device)
    degree = starts.diff()
    if not len(heads):
        return label
    few = torch.cat([starts[:-1][degree > 0], starts[1:][degree > 1] - 1])
    label = _join(label, tails[few], heads[few])
    degree[label == label.bincount().argmax()] = 0
    nodes = torch.repeat_interleave(degree)
    rest = (starts[:-1] - degree.cumsum(0) + degree)[nodes] + torch.arange(len(nodes), device=nodes.device)
    return _join(label, nodes, heads[rest])


def _join(label: Tensor, tails: Tensor, heads: Tensor) -> Tensor:
    """Hooks each tree under its lowest neighbour and flattens it. Two rounds at least halve the trees."""
    while True:
        tails, heads = label.index_select(0, tails), label.index_select(0, heads)
        apart = (tails != heads).nonzero()[:, 0]
        if not len(apart):
            return label
        tails, heads = tails[apart], heads[apart]
        label.scatter_reduce_(0, tails.maximum(heads).long(), tails.minimum(heads), "amin")
        while not torch.equal(grandparent := label.index_select(0, label), label):
            label = grandparent
