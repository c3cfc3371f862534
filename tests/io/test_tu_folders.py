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
