"""Building graphs, and the errors for bad input."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
import warnings

import graph_cases as cases
import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy.sparse import csgraph

import sizegen
from sizegen._graph import Graph, checks
from sizegen._graph.adjacency import Adjacency
from sizegen._graph.panels import check_segments, hop_panel, walk_panel


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """A device, for tests that build a graph there and need no kernel."""
    return request.param


def transition(graph):
    return graph.walk_power(1).to_dense().tolist()


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("count", [0, 40])
def test_edge_index_lists_each_direction_once_in_order(count, directed, place):
    pairs = np.random.default_rng(0).integers(9, size=(count, 2))
    graph = Graph(torch.from_numpy(pairs.T).to(place), 12, directed=directed)
    expected = (nx.DiGraph if directed else nx.Graph)(pairs.tolist()).to_directed().edges
    graph.edge_index.zero_()  # the graph keeps its own copy
    assert graph.edge_index.T.tolist() == sorted(map(list, expected))
    assert graph.edge_index.shape == (2, len(expected))
    assert (graph.edge_index.dtype, graph.edge_index.device) == (torch.int64, graph.device)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize(("directed", "edges"), [(False, 3), (True, 4)])
def test_repeats_count_once_and_loops_are_kept(directed, edges, dtype, place):
    edge_index = torch.tensor([[0, 0, 1, 2, 2, 1], [1, 1, 0, 2, 2, 2]], dtype=dtype, device=place)
    graph = Graph(edge_index, directed=directed)
    assert (graph.num_nodes, graph.num_edges, graph.directed, graph.device.type) == (
        3,
        edges,
        directed,
        place,
    )
    assert transition(graph) == [[0, 1, 0], [0.5, 0, 0.5], [0, 0, 1] if directed else [0, 0.5, 0.5]]


@pytest.mark.filterwarnings("ignore:parallel edges")
@pytest.mark.parametrize("name", cases.NAMES)
def test_compressed_rows_and_components_equal_scipy(name, place):
    matrix = cases.case(name)
    n, entries = matrix.shape[0], matrix.tocoo()
    order = np.random.default_rng(0).permutation(np.tile(np.arange(matrix.nnz), 2))
    edge_index = torch.tensor(np.stack([entries.row, entries.col])[:, order], device=place)
    graph = Graph(edge_index, n, weight=entries.data[order], directed=True)
    arrays = Adjacency(*(tensor.cpu().numpy() for tensor in graph._adjacency))
    expected = cases.walks(matrix, range(n), 1)
    for parts, layout in [(arrays[:3], sp.csr_array), (arrays[3:6], sp.csc_array)]:
        actual = layout(parts[::-1], shape=(n, n))
        assert actual.has_canonical_format
        np.testing.assert_allclose(actual.toarray(), expected, rtol=1e-7)
    if ((matrix > 0) != (matrix.T > 0)).nnz:
        assert not len(arrays.component)
    else:
        labels = csgraph.connected_components(matrix)[1]
        np.testing.assert_array_equal(arrays.component, np.unique(labels, return_index=True)[1][labels])


@pytest.mark.parametrize("n", [0, 3])
def test_a_graph_may_have_no_edges(n, device):
    graph = Graph([], n, weight=[]).to(device)
    assert graph.num_edges == 0
    assert torch.equal(graph.shortest_paths().cpu(), torch.eye(n).int() - 1)
    assert torch.equal(graph.walk_power(2).to_dense().cpu(), torch.zeros(n, n))
    assert graph.shortest_paths([]).shape == graph.walk_power(1, []).shape == (0, n)
    assert hop_panel(graph._adjacency, range(0), 3, None).shape == (0, n)
    assert walk_panel(graph._adjacency, range(n), (), None).shape == (0, n, n)


def test_inputs_are_copied_and_left_alone():
    edge_index, weight = torch.tensor([[0, 0], [2, 1]]), torch.tensor([3.0, 1.0], dtype=torch.float64)
    graph = Graph(edge_index, weight=weight, directed=True)
    assert edge_index.tolist() == [[0, 0], [2, 1]]
    edge_index.zero_(), weight.zero_()
    assert transition(graph)[0] == [0, 0.25, 0.75]


def test_arrays_may_be_reversed_unsigned_or_read_only():
    pairs = np.array([[0, 1], [1, 2]], np.uint64)
    pairs.flags.writeable = False
    assert Graph(pairs.T[::-1], directed=True).shortest_paths(range(2, 3)).tolist() == [[2, 1, 0]]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([[0, -7], [1, 2]],), {}, ValueError, "negative node id -7"),
        (([[0, 9], [1, 2]], 9), {}, ValueError, "node id 9, but the graph has 9 nodes"),
        (([[0], [2**40]],), {}, ValueError, f"node id {2**40}"),
        (([[0], [1]], 2**31), {}, ValueError, "at most"),
        (([[0], [1]], 2.0), {}, TypeError, "num_nodes must be an integer"),
        (([[0.0], [1.0]],), {}, TypeError, "integer node ids"),
        (([[0, 1], [1, 2], [2, 3]],), {}, ValueError, "transpose"),
        (([[0], [1]],), {"weight": [1, 2]}, ValueError, r"shape \(1,\)"),
        (([[0], [1]],), {"weight": [-1]}, ValueError, r"edge \(0, 1\) has -1"),
        (([[0], [1]],), {"weight": [np.nan]}, ValueError, "finite"),
        (([[4, 4], [5, 5]],), {"weight": [1, 2], "directed": True}, ValueError, r"edge \(4, 5\).*sums them"),
        (([[4, 5], [5, 4]],), {"weight": [1, 2]}, ValueError, r"edge \(4, 5\).*directed=True"),
    ],
)
def test_bad_edges_are_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        Graph(*arguments, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda graph: graph.shortest_paths([0, 3]), ValueError, "sources has the node id 3"),
        (lambda graph: graph.shortest_paths([2**32]), ValueError, f"node id {2**32}"),
        (lambda graph: graph.shortest_paths(1), ValueError, "one-dimensional"),
        (lambda graph: graph.shortest_paths([True, False, True]), TypeError, "integer node ids"),
        (lambda graph: graph.walk_power(1, [-1]), ValueError, "rows has the negative node id -1"),
        (lambda graph: graph.walk_power(-1), ValueError, "k must be at least 0"),
        (lambda graph: graph.walk_power(2**31), ValueError, "k must be at most"),
        (lambda graph: graph.walk_power(1.5), TypeError, "k must be an integer"),
        (lambda graph: graph.to("meta").shortest_paths(), RuntimeError, "not on meta"),
        (lambda graph: hop_panel(graph._adjacency, range(4), 2, None), ValueError, "3 nodes"),
        (lambda graph: hop_panel(graph._adjacency, range(3), -1, None), ValueError, "cap"),
        (lambda graph: walk_panel(graph._adjacency, range(3), (-1,), None), ValueError, "steps"),
        (lambda graph: check_segments(graph._adjacency, torch.tensor([0, 2])), ValueError, "from 0 to"),
        (
            lambda graph: hop_panel(graph._adjacency, range(1), 2, torch.tensor([0, 1, 3])),
            ValueError,
            "crosses",
        ),
    ],
)
def test_bad_requests_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(Graph([[0, 1], [1, 2]]))


def test_results_that_cannot_fit_are_refused():
    n = 1_000_000
    star = Graph(torch.stack([torch.zeros(n).long(), torch.arange(n)]))
    with pytest.raises(MemoryError, match=r"4,000\.0 GB.*row blocks"):
        star.shortest_paths()
    with pytest.raises(MemoryError, match=r"8,000\.0 GB.*row blocks"):
        star.walk_power(2)
    assert len(star.walk_power(0).values()) == n


def test_an_id_that_implies_too_many_nodes_is_refused(monkeypatch):
    monkeypatch.setattr(checks, "memory_of", lambda device: 10**7)
    with pytest.raises(MemoryError, match=r"a graph of 2,000,001 nodes.*renumber"):
        Graph([[0], [2_000_000]])


@pytest.mark.parametrize("edge", [(1, 4), (4, 1), (2, 3)])
def test_an_edge_across_segments_is_named(edge, place):
    edge_index = torch.tensor([(0, 1), (1, 2), (3, 4), (4, 5), edge], device=place).T
    segments = torch.tensor([0, 3, 3, 6, 7])
    check_segments(Graph(edge_index[:, :-1], 7, directed=True)._adjacency, segments)
    with pytest.raises(ValueError, match=rf"edge \({edge[0]}, {edge[1]}\) crosses"):
        check_segments(Graph(edge_index, 7, directed=True)._adjacency, segments)


def test_scipy_matrices_mean_their_values():
    matrix = sp.coo_matrix(([1, 2, 1, 0], ([0, 0, 0, 1], [1, 1, 2, 0])), shape=(3, 3))
    graph = Graph.from_scipy(matrix)
    assert (graph.directed, graph.num_edges, matrix.nnz) == (True, 2, 4)
    assert transition(graph) == [[0, 0.75, 0.25], [0, 0, 0], [0, 0, 0]]
    with pytest.raises(ValueError, match="square"):
        Graph.from_scipy(sp.csr_array((2, 3)))
    with pytest.raises(TypeError, match="ndarray"):
        Graph.from_scipy(np.eye(2))


@pytest.mark.filterwarnings("ignore:parallel edges")
@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiDiGraph])
def test_networkx_graphs_keep_their_order_and_direction(kind):
    source = kind([("z", "a", {"weight": 3}), ("z", "m"), ("z", "m")])
    source.add_node("alone")
    graph = Graph.from_networkx(source)
    assert (graph.num_nodes, graph.num_edges, graph.directed) == (4, 2, source.is_directed())
    assert transition(graph)[:2] == [[0, 0.75, 0.25, 0], [not source.is_directed(), 0, 0, 0]]
    assert transition(Graph.from_networkx(source, weight=None))[0] == [0, 0.5, 0.5, 0]


def test_pyg_batches_keep_directions_and_weights():
    pyg = pytest.importorskip("torch_geometric.data")
    data = pyg.Data(
        edge_index=torch.tensor([[0, 0], [1, 2]]), edge_weight=torch.tensor([1.0, 3.0]), num_nodes=4
    )
    batch = pyg.Batch.from_data_list([data, data])
    graph = Graph.from_pyg(batch)
    check_segments(graph._adjacency, batch.ptr)
    assert transition(graph)[4:6] == [[0, 0, 0, 0, 0, 0.25, 0.75, 0], [0] * 8]
    with pytest.raises(ValueError, match="no attribute 'cost'"):
        Graph.from_pyg(data, weight="cost")


def test_pyg_data_may_have_no_edges(place):
    pyg = pytest.importorskip("torch_geometric.data")
    data = pyg.Data(x=torch.ones(3, 2)).to(place)
    for given, nodes in [(data, 3), (pyg.Batch.from_data_list([data, data]), 6)]:
        graph = Graph.from_pyg(given)
        assert (graph.num_nodes, graph.num_edges, graph.device.type) == (nodes, 0, place)
    model = sizegen.nn.Transformer(2, 4, 1, encodings=sizegen.nn.ShortestPath(4)).to(place)
    torch.testing.assert_close(model(data)[0], model(data.x, graph=Graph([], 3).to(place)))


def test_pyg_edges_that_cannot_be_read_are_not_taken_for_none():
    pyg = pytest.importorskip("torch_geometric.data")
    with pytest.raises(TypeError, match="edges in adj_t"):
        Graph.from_pyg(pyg.Data(num_nodes=2, adj_t=torch.eye(2)))
    with pytest.raises(TypeError, match="homogeneous PyG Data or Batch, not HeteroData"):
        Graph.from_pyg(pyg.HeteroData({("a", "to", "a"): {"edge_index": torch.tensor([[0], [1]])}}))


@pytest.mark.parametrize("weight", [1, 2])
@pytest.mark.parametrize("kind", [nx.MultiDiGraph, nx.MultiGraph])
def test_parallel_edges_count_once_with_a_warning(kind, weight):
    source = kind([(tail, head, {"weight": weight}) for tail, head in [(0, 1), (0, 1), (0, 2)]])
    with pytest.warns(UserWarning, match=r"parallel edges, such as \(0, 1\)") as caught:
        assert transition(Graph.from_networkx(source))[0] == [0, 0.5, 0.5]
    assert len(caught) == 1
    summed = Graph.from_scipy(nx.to_scipy_sparse_array(source))  # as the warning advises
    assert transition(summed)[0] == pytest.approx([0, 2 / 3, 1 / 3])


def test_a_weight_that_wants_a_gradient_is_warned_of():
    weight = torch.tensor([3.0, 1.0], requires_grad=True)
    with pytest.warns(UserWarning, match="weights get none"):
        assert transition(Graph([[0, 0], [1, 2]], weight=weight))[0] == [0, 0.75, 0.25]


def test_nothing_is_said_where_nothing_is_lost():
    with warnings.catch_warnings(action="error"), torch.no_grad():
        Graph([[0, 1], [1, 0]], weight=torch.ones(2, requires_grad=True))
        Graph([[0, 0], [1, 1]], directed=True)
        Graph.from_networkx(nx.MultiDiGraph([(0, 1), (1, 0)]))


def through_a_file(graph, **options):
    torch.save(graph, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "carry",
    [
        copy.deepcopy,
        lambda graph: pickle.loads(pickle.dumps(graph)),
        through_a_file,
        lambda graph: through_a_file(graph, _use_new_zipfile_serialization=False),
        lambda graph: Graph.from_scipy(cases.path(9)),
    ],
    ids=["deepcopy", "pickle", "save", "older-save", "built"],
)
def test_a_graph_from_inference_mode_can_be_trained_on(carry):
    graph, tokens = Graph.from_scipy(cases.path(9)), torch.randn(1, 9, 4)
    with torch.inference_mode():
        carried = carry(graph)

    def gradient(graph):
        table = torch.zeros(1, 4, requires_grad=True)
        output = sizegen.attention(tokens, tokens, tokens, bias=sizegen.rpe.ShortestPath(graph, table))
        return torch.autograd.grad(output.square().sum(), table)[0]

    assert torch.equal(gradient(carried), gradient(graph))
    assert carried._adjacency.in_nodes is carried._adjacency.out_nodes


def through_a_worker(graph):
    return next(iter(torch.utils.data.DataLoader([graph], batch_size=None, num_workers=1)))


@pytest.mark.parametrize("carry", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), through_a_worker])
def test_graphs_survive_copying(carry):
    graph = Graph.from_scipy(cases.case("weighted"))
    carried = carry(graph)
    assert repr(carried) == repr(graph)
    assert torch.equal(carried.shortest_paths([5]), graph.shortest_paths([5]))
    assert transition(carried) == transition(graph)


def test_a_pickle_names_only_the_public_class():
    graph = Graph([[0], [1]])
    entries = pickletools.genops(pickle.dumps(graph, protocol=2))
    names = {name for code, name, _ in entries if code.name == "GLOBAL" and name.startswith("sizegen")}
    assert names == {"sizegen Graph"}
    adjacency = pickle.loads(pickle.dumps(graph))._adjacency
    assert adjacency.in_nodes is adjacency.out_nodes


def test_moving_to_the_same_device_is_free(place):
    graph = Graph([[0], [1]]).to(place)
    assert graph.to(place) is graph
    assert graph._adjacency.in_nodes is graph._adjacency.out_nodes


def test_importing_loads_no_graph_library():
    program = "import sys, sizegen._graph; print({'scipy', 'networkx', 'torch_geometric'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
