"""GraphML as tools write it, GEXF, Pajek, METIS, DIMACS and the layouts of NPZ."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sizegen import io


def both_ways(weights):
    return weights | {(v, u): weight for (u, v), weight in weights.items()}


def write_metis(network, path):
    lists = (" ".join(f"{v + 1} {data['weight']}" for v, data in network[u].items()) for u in network)
    path.write_text(f"% a comment\n{len(network)} {network.size()} 1\n" + "\n".join(lists) + "\n")


def write_dimacs(network, path):
    arcs = [f"a {u + 1} {v + 1} {weight}\n" for u, v, weight in network.to_directed().edges(data="weight")]
    path.write_text(f"c a comment\np sp {len(network)} {len(arcs)}\n" + "".join(arcs))


def write_csr(prefix):
    def write(network, path):
        matrix = nx.to_scipy_sparse_array(network)
        parts = {prefix + part: getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}
        np.savez(path, **parts, idx_to_node=np.array({}))

    return write


def write_edge_index(network, path):
    *ends, weights = np.array(list(network.to_directed().edges(data="weight"))).T
    np.savez(path, edge_index=ends, edge_weight=weights, x=np.ones((len(network), 3)))


def write_ends(network, path):
    tails, heads, weights = np.array(list(network.to_directed().edges(data="weight"))).T
    np.savez(path, src=tails, dst=heads, weight=weights, num_nodes_list=[len(network)])


def write_coo(network, path):
    matrix = nx.to_scipy_sparse_array(network, format="coo")
    np.savez(path, row=matrix.row, col=matrix.col, data=matrix.data, shape=matrix.shape)


WRITERS = {
    "g.gexf": nx.write_gexf,
    "g.graphml": nx.write_graphml,
    "g.net": nx.write_pajek,
    "g.graph": write_metis,
    "g.gr": write_dimacs,
    "adj.npz": write_csr("adj_"),
    "dotted.npz": write_csr("adj_matrix."),
    "index.npz": write_edge_index,
    "ends.npz": write_ends,
    "coo.npz": write_coo,
    "dense.npz": lambda network, path: np.savez(path, adj=nx.to_numpy_array(network), labels=[0]),
}


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(nodes=st.integers(2, 12), seed=st.integers(0, 99), directed=st.booleans())
def test_random_graphs_survive(tmp_path_factory, edges, name, nodes, seed, directed):
    directed = directed and name != "g.graph"
    network = nx.gnm_random_graph(nodes, 1 + seed % nodes, seed, directed)
    nx.set_edge_attributes(network, {edge: 1 + i % 3 for i, edge in enumerate(network.edges)}, "weight")
    WRITERS[name](network, path := tmp_path_factory.getbasetemp() / name)
    content = io.read(path, directed=directed and name in ("g.gr", "index.npz", "ends.npz"))
    ids = content.node_ids.tolist()
    assert len(ids) == nodes
    assert edges(content) == {(ids[u], ids[v]): w for u, v, w in network.to_directed().edges(data="weight")}


@pytest.mark.parametrize("name", ["g.gexf", "g.graph", "g.gr", "adj.npz"])
def test_a_cut_is_refused(tmp_path, save, refusal, name):
    WRITERS[name](nx.karate_club_graph(), tmp_path / name)
    whole = (tmp_path / name).read_bytes()
    for length in range(30, len(whole) - 9, len(whole) // 20):
        assert refusal(save(name, whole[:length]))


NESTED = """<graphml{}><key id="w" for="edge" attr.name="weight" attr.type="real"/>
<graph edgedefault="undirected">
  <node id="a"><graph edgedefault="undirected">
    <node id="a1"/><node id="a2"/><edge source="a1" target="a2"><data key="w">2</data></edge>
  </graph></node>
  <node id="b"/><edge source="b" target="a1"{}/>
</graph></graphml>"""


@pytest.mark.parametrize(
    "namespace", ["", ' xmlns="http://graphml.graphdrawing.org/xmlns/graphml"', ' a="b"']
)
def test_graphml_nested_in_any_namespace(save, edges, namespace):
    content = io.read(save("g.xml", NESTED.format(namespace, "")))
    assert sorted(content.node_ids) == ["a", "a1", "a2", "b"] and not content.graph.directed
    assert edges(content) == both_ways({("a1", "a2"): 2, ("b", "a1"): 1})


def test_mixed_edges_make_a_directed_graph(save, edges):
    gexf = """<gexf><graph defaultedgetype="directed"><nodes>
    <node id="a"><nodes><node id="a1"/><node id="a2"/></nodes></node><node id="b"/></nodes>
    <edges><edge source="a1" target="a2" type="undirected" weight="2"/><edge source="b" target="a1"/></edges>
    </graph></gexf>"""
    pajek = '*Vertices 4\n1 "a" .5 .5\n2 a1\n3 a2\n4 b\n*Arcs\n4 2 c Blue\n*EDGES\n% note\n2 3 2 c Red\n'
    for text in (NESTED.format("", ' directed="true"'), gexf, pajek):
        content = io.read(save("g", text))
        assert content.graph.num_nodes == 4
        assert edges(content) == {("a1", "a2"): 2, ("a2", "a1"): 2, ("b", "a1"): 1}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g.net", "*Vertices 4\n*Edgeslist\n2 1 3\n"),
        (
            "g.net",
            '*Network n\n*vertices 4\n1 "A B"\n2 "A B"\n3 c\n4 d\n*Arcs\n*Edges :1 "likes"\n1 2\n2 3\n',
        ),
        ("g.net", "*Vertices 4\n*Matrix\n0 1 0 0\n1 0 1.0 0\n0 1 0 0.0\n0 0 0 0\n"),
        ("g.col", "p edge 4 2\nn 1 5\ne 1 2\nc halfway\ne 3 2\n"),
        ("g.graph", "4 2\n2\n% halfway\n1 3\n2"),
        ("g.metis", "4 2 110 2\n9 8 7 2\n\n9 8 7 1 3\n\n9 8 7 2\n\n9 8 7\n"),
    ],
)
def test_dialects(save, edges, name, text):
    content = io.read(save(name, text))
    assert content.node_ids.tolist() == [1, 2, 3, 4] and edges(content) == both_ways({(1, 2): 1, (2, 3): 1})


@pytest.mark.parametrize("name", ["g.graph", "g.net", "g.gr", "g.bin"])
@pytest.mark.parametrize("text", ["1 2\n2 3\n", "from,to\n1,2\n2,3\n"])
def test_an_edge_list_may_have_a_general_name(save, edges, name, text):
    assert edges(io.read(save(name, text))) == both_ways({(1, 2): 1, (2, 3): 1})


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("g.graph", "3 2\n2\n1 3\n1\n", "not listed at both its ends"),
        ("g.graph", "3 2\n2\n1 4\n2\n", "node 4 is out of range"),
        ("g.graph", "3 2\n2\n1 x\n2\n", "line 3, '1 x'"),
        ("g.csv", "weight,b\n1,10\n1,3\n", "two columns of nodes beside the weight"),
        ("g.txt", "1 2\n2 3\n" + "\0" * 50 + "\n3 4\n", "line 3 has a NUL byte"),
        ("g.gr", "p sp 2 1\na 0 1 5\n", "node 0 is out of range"),
        ("g.net", "*Vertices 2\n1 a\n", "truncated"),
        ("g.net", "*Vertices 2\n*Edges\n1 2\n1\n", "line 4"),
        ("g.net", "*Vertices 2\n*Edges\n1 2\n*Vertices 3\n", "not part of one Pajek network"),
        ("g.graphml", "<graphml><graph><hyperedge/></graph></graphml>", "hyperedges"),
        ("g.gexf", '<gexf><graph><edges><edge source="a"/></edges></graph></gexf>', "source or target"),
    ],
)
def test_damage_is_named(save, refusal, name, text, cause):
    assert cause in refusal(save(name, text))


def test_key_picks_among_graphs_and_meshes(tmp_path, refusal, edges):
    np.savez(path := tmp_path / "g.npz", edge_index=[[0, 0], [1, 2]], other=[[5, 6], [6, 7], [7, 7]])
    assert edges(io.read(path, directed=True)) == {(0, 1): 1, (0, 2): 1}
    assert edges(io.read(path, directed=True, key="other")) == {(5, 6): 1, (6, 7): 1, (7, 7): 1}
    np.savez(path, vertices=np.eye(3) * [2, 2, 0], faces=[[0, 1, 2]], edges=[[0, 1]])
    assert io.read(path).area == 2
    np.savez(path, edge_index=[[0, 0, 1], [1, 1, 2]], num_nodes_list=[2, 3], num_edges_list=[1, 2])
    assert "2 graphs, whose ids may restart" in refusal(path)
    np.savez(path, edges=np.array([{}]))
    assert "never unpickled" in refusal(path)
