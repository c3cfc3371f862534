import pytest
import torch

from sizegen import io

PARTS = {
    "A": "1, 2\n2, 1\n3, 4\n4, 3\n4, 5\n5, 4\n",
    "graph_indicator": "1\n1\n2\n2\n2\n",
    "graph_labels": "1\n-1\n",
    "node_labels": "7\n8\n7\n7\n9\n",
    "node_attributes": "0.5, 1\n1.5, 1\n2.5, 1\n3.5, 1\n4.5, 1\n",
}


@pytest.fixture
def folder(save, tmp_path):
    def folder(name="DS_{}.txt".format, resave=str, **changes):
        for part, text in (PARTS | changes).items():
            if text is not None:
                save(name(part), resave(text))
        return tmp_path

    return folder


@pytest.mark.parametrize(
    ("name", "resave"),
    [
        ("DS_{}.txt".format, str),
        ("raw/DS_{}.txt".format, lambda text: text.replace(", ", "\t").rstrip()),
        (lambda part: f"DS_{part}.txt.gz".upper(), lambda text: "\ufeff" + text.replace("\n", ";\r\n\r\n")),
    ],
)
def test_contents(folder, name, resave):
    data = io.read(folder(name, resave))
    assert (data.graph.num_nodes, data.graph.num_edges, data.ptr.tolist()) == (5, 3, [0, 2, 5])
    assert (data.labels.tolist(), data.label_values.tolist()) == ([1, 0], [-1, 1])
    assert data.node_labels.tolist() == [7, 8, 7, 7, 9]
    assert data.node_attributes.tolist() == [[i + 0.5, 1] for i in range(5)]
    assert data.ptr.dtype == data.labels.dtype == torch.int64 and data.notes == ()


def test_optional_and_unread_files(folder):
    data = io.read(folder(node_labels=None, node_attributes=None, edge_labels="0\n"))
    assert data.node_labels is None and data.node_attributes is None
    assert data.notes == ("Ignored 'DS_edge_labels.txt'.",)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7, 1\n" * 5, [[7, 1]] * 5),
        ("7\n8, 0, 2\n7\n7\n9, 1\n", [[7, -1, -1], [8, 0, 2], *[[7, -1, -1]] * 2, [9, 1, -1]]),
    ],
)
def test_several_node_labels_a_row(folder, text, expected):
    assert io.read(folder(node_labels=text)).node_labels.tolist() == expected


def test_graphs_without_labels_form_one_class(folder):
    data = io.read(folder(graph_labels=None))
    assert data.ptr.tolist() == [0, 2, 5] and io.describe(data)["classes"] == {0: 2}
    assert data.notes == ("Found no class for each graph, so all have the label 0.",)


OGB = {
    "edge": "0,1\n0,1\n2,1\n",
    "num-node-list": "2\n1\n3\n",
    "num-edge-list": "1\n0\n2\n",
    "graph-label": "1\n0\n1\n",
    "node-feat": "5,0\n" * 6,
}


@pytest.fixture
def ogb(save, tmp_path):
    def ogb(changes=()):
        for part, text in (OGB | dict(changes)).items():
            save(f"raw/{part}.csv.gz", text)
        return tmp_path

    return ogb


def test_ogb_ids_restart_in_each_graph(ogb):
    for data in (io.read(ogb()), io.read(ogb() / "raw")):
        assert data.graph.edge_index.T.tolist() == [[0, 1], [1, 0], [3, 4], [4, 3], [4, 5], [5, 4]]
        assert (data.ptr.tolist(), data.labels.tolist(), data.notes) == ([0, 2, 3, 6], [1, 0, 1], ())
        assert data.node_labels.tolist() == [[5, 0]] * 6 and data.node_attributes is None


@pytest.mark.parametrize("labels", ["0.5\n1.5\n-2\n", "1,,0\n,,1\n0,0,\n"], ids=["quantity", "tasks"])
def test_ogb_without_classes(ogb, labels):
    data = io.read(ogb({"graph-label": labels, "node-feat": "0.5\n" * 6}))
    assert data.labels.tolist() == [0, 0, 0] and "Ignored 'graph-label.csv.gz'." in data.notes
    assert data.node_attributes.tolist() == [[0.5]] * 6 and data.node_labels is None


def test_ogb_edges_alone_name_the_folder(ogb, save, refusal):
    assert refusal(ogb() / "raw/edge.csv.gz").endswith(f"pass the folder {ogb()}")
    assert "OGB" in refusal(save("copied/edge.csv.gz", "0,1\n1,2\n" * 9))
    one_graph = ogb({"num-node-list": "3\n", "num-edge-list": "3\n"})
    assert io.read(one_graph / "raw/edge.csv.gz").graph.num_edges == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge": "0,1\n0,1\n"}, "edge.csv.gz: 2 rows for 3 edges"),
        ({"edge": "0,2\n0,1\n2,1\n"}, "row 1 of edge.csv has a node out of"),
        ({"graph-label": "1\n0\n"}, "graph-label.csv.gz: 2 rows for 3 graphs"),
        ({"num-node-list": f"2\n1\n{10**12}\n"}, "1,000,000,000,003 nodes"),
        ({"num-edge-list": f"1\n0\n{10**12}\n"}, "1,000,000,000,001 edges"),
    ],
)
def test_ogb_damage_is_named(ogb, refusal, changes, message):
    assert message in refusal(ogb(changes))


def test_interleaved_graphs_are_gathered(folder):
    data = io.read(folder(A="2,5\n5,2\n1,3\n3,1\n", graph_indicator="2\n1\n2\n2\n1\n"))
    assert data.node_labels.tolist() == [8, 9, 7, 7, 7]
    assert data.graph.shortest_paths(torch.tensor([0, 2])).tolist() == [
        [0, 1, -1, -1, -1],
        [-1, -1, 0, 1, -1],
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": None}, "DS_A.txt is missing"),
        ({"graph_indicator": None}, "no NAME_graph_indicator.txt"),
        ({"A": ""}, "DS_A.txt: the file is empty"),
        ({"A": "1, 2\n2,"}, "DS_A.txt: line 2"),
        (
            {"A": "3, 4\n4, 3\n4, 5\n", "graph_indicator": "1\n" * 5 + "2\n"},
            "DS_A.txt: the file is truncated",
        ),
        ({"A": "0, 1\n"}, "DS_A.txt: node 0 is out of range"),
        ({"A": "2, 3\n"}, "DS_A.txt: the edge from 2 to 3 joins graph 1 to graph 2"),
        ({"graph_indicator": "1\n1\n"}, "graph 2 of 2 has no nodes"),
        ({"graph_indicator": f"1\n{10**12}\n"}, "graph 1000000000000 is out of range"),
        ({"graph_labels": "0.5\n1\n"}, "DS_graph_labels.txt: line 1"),
        ({"node_labels": "1\n"}, "DS_node_labels.txt: 1 row for 5 nodes"),
        ({"node_attributes": "1\nnan\n1\n1\n1\n"}, "DS_node_attributes.txt: line 2"),
    ],
)
def test_damage_is_named(folder, refusal, changes, message):
    assert message in refusal(folder(**changes))
