import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sizegen import io
from sizegen.io import _names, _source

PAIRS = [(10, 3), (3, 70), (70, 10), (70, 5)]
NAMES = [("New York", "Zürich"), ("Zürich", "NA"), ("NA", "New York"), ("NA", "C#")]


def table(template, header="", pairs=PAIRS):
    return header + "".join(template.format(*pair, i=i) + "\n" for i, pair in enumerate(pairs))


def both_ways(pairs):
    return {edge: 1 for u, v in pairs for edge in ((u, v), (v, u))}


SAME_EDGES = {
    "spaces": table("{} {}"),
    "tabs": table("{}\t{}"),
    "tabs-and-spaces": "10\t3\n3 70\n 70 \t 10\n70\t5",
    "commas": table("{}, {}"),
    "semicolons": table("{};{};", "sep=;\n"),
    "bars": table("{}|{}"),
    "quoted": table('"{}","{}"', '"from","to"\n'),
    "crlf-bom": "\ufeff" + table("{},{}").replace("\n", "\r\n"),
    "cr": table("{},{}").replace("\n", "\r"),
    "blank-rows": table("{},{}\n,\n  \n", "\n,\n"),
    "some-trailing-commas": "10,3,\n3,70\n70,10,,\n70,5\n",
    "comments": table("{} {} # an edge\n% more", "# a, b; c\n// d\n"),
    "unknown-header": table("{},{}", "citing paper,cited paper\n"),
    "title": table("{},{}", "Roads, 2024, by county\nExported today,\n,\nSOURCE,TARGET\n"),
    "title-without-header": table("{} {}", "A small test graph\n"),
    "offset": table(",{},{}", ",Roads,\n,,\n,a,b\n"),
    "repeated-header": table("u,v\n{},{}"),
    "reordered": table("{i},{1},Directed,{0}", "Id,Target,Type,Source\n"),
    "remarks": 'source,target,remark\n10,3,\n3,70,"new, or not"\n70,10,\n70,5,\n',
    "times": table("{},{},17000{i}", "src,dst,timestamp\n"),
    "weight-first": table("1,{},{}", "weight,a,b\n"),
    "edge-ids": table("{i},{},{}", "edge_id,u,v\n"),
    "pandas-index": table("{i},{},{}", ",a,b\n"),
    "pandas-index-tabs": table("{i}\t{}\t{}", "\tsource\ttarget\n"),
    "r-row-names": table('"{i}" {} {}', '"from" "to"\n'),
    "networkx": table("{} {} {{}}"),
    "units": table("{},{},1", "source,target,weight\n,,km\n"),
    "savetxt": table("{:.18e} {:.18e}", "# source target\n"),
    "snap": table("{}\t{}", "# Nodes: 4 Edges: 4\n# FromNodeId\tToNodeId\n"),
    "konect": table("{} {} 1 17000{i}", "% sym unweighted\n% 4 4 4\n"),
    "ones": table("{} {} 1"),
    "repeats": table("{0} {1}\n{1} {0}\n{0} {1}"),
}


@pytest.mark.parametrize("name", ["edges.txt", "EDGES.CSV.GZ", "out.roads"])
@pytest.mark.parametrize("form", SAME_EDGES)
def test_tables_give_the_same_graph(save, edges, name, form):
    content = io.read(save(name, SAME_EDGES[form]))
    assert content.node_ids.tolist() == [3, 5, 10, 70]
    assert edges(content) == both_ways(PAIRS)


@pytest.mark.parametrize(
    ("template", "header"),
    [
        ("{},{}", ""),
        ("{}\t{}", "Flights of 2024\nFrom\tTo\n"),
        (" {} ; {} ;", "Flights, so far;;\n"),
        ('"{}" "{}"', "# flights\n"),
        ('"{}", "{}"', "#source,target\n"),
        ("{},{},1", "city,other city,flights\n"),
    ],
)
def test_names(save, edges, template, header):
    assert edges(io.read(save("e.csv", table(template, header, NAMES)))) == both_ways(NAMES)


@pytest.mark.parametrize(
    "pairs",
    [
        [("007", "7"), ("7", "8")],
        [("a", "1"), ("b", "1")],
        [("http://a/%20", "http://b"), ("http://b", "http://c")],
        [("Room 1", "Room 2"), ("Room 2", "Room 3")],
        [("192.168.100.200", "10.100.200.255"), ("10.100.200.255", "10.100.200.254")],
        [(2**62 + 1, 2**62), (2**62, 0)],
        [(str(10**20), "1"), ("1", "2")],
    ],
)
def test_ids_are_kept_exactly(save, edges, pairs):
    assert edges(io.read(save("e.csv", table("{},{}", pairs=pairs)))) == both_ways(pairs)


def test_ids_with_exponents_are_read_only_if_they_are_exact(save, refusal, monkeypatch):
    monkeypatch.setattr(_source, "_BLOCK_LENGTH", 100)
    text = "from,to\n" + "1e+05,2\n" * 99
    assert io.read(save("e.csv", text)).node_ids.tolist() == [2, 100_000]
    assert "line 101, column 'to': '1.23E+11' is an id" in refusal(save("e.csv", text + "2,1.23E+11\n"))


def test_ids_with_a_point_can_be_read_as_names(save, refusal, edges):
    pairs = [("1501.001", "1501.0010"), ("1501.0010", "1502.5")]
    path = save("e.csv", table("{},{}", "from,to\n", pairs))
    assert "--kind graph" in refusal(path)
    assert edges(io.read(path, kind="graph")) == both_ways(pairs)


@pytest.mark.parametrize("mark", ["NA", "nan", "NULL", "?"])
def test_a_name_that_may_mark_a_missing_value_is_noted(save, mark):
    notes = io.read(save("e.csv", f"from,to\nann,bob\nbob,{mark}\n")).notes
    assert f"Read '{mark}' as a node; if it marks a missing value, delete its rows." in notes


@pytest.mark.parametrize(("first", "cause"), [("\t4", "has 1 column"), ("9\t", "or that line lacks a value")])
def test_a_first_row_that_lacks_a_cell_is_not_taken_for_a_count(save, refusal, first, cause):
    message = refusal(save("e.tsv", table("{}\t{}", f"{first}\n")))
    assert "line 1" in message and cause in message


@pytest.mark.parametrize("hashes_collide", [False, True])
@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.text("ab", min_size=1, max_size=12), min_size=1), min_size=1, max_size=4))
def test_names_are_numbered_exactly(hashes_collide, parts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_names, "_ROWS_AT_ONCE", 3)
        if hashes_collide:
            patch.setattr(_names, "_order_by_hash", lambda rows: np.arange(len(rows)))
        codes = (names := _names.Names()).encode_bytes([np.array(part, "S") for part in parts])
    distinct, ranks = names.sort([])
    assert distinct.tolist() == sorted({name for part in parts for name in part})
    assert [distinct[ranks[part]].tolist() for part in codes] == parts


@pytest.mark.parametrize("header", ["", "source\ttarget\n", "citing\tcited\n"])
@pytest.mark.parametrize("place", [0, 2, 1500])
def test_ids_may_mix_numbers_and_names(save, refusal, edges, header, place):
    pairs = [(str(i), str(i + 1)) for i in range(1500)]
    pairs[place:place] = [("7", "ann97"), ("ann97", "bob98")]
    pairs[place + 9 : place + 9] = [("bob98", "8"), ("9", "cy99")]
    path = save("e.cites", table("{}\t{}", header, pairs))
    if header.startswith("citing") and place < 1000:  # as among names alone
        assert "--header or --no-header" in refusal(path)
        assert edges(io.read(path, header=True)) == both_ways(pairs)
    else:
        assert edges(io.read(path)) == both_ways(pairs)


@pytest.mark.parametrize("before", [0, 3, 100_000])
def test_a_nul_byte_is_reported_on_its_line(save, refusal, before):
    assert f"line {before + 2} has a NUL" in refusal(save("e.txt", "1 2\n" * before + "10 20\n2\0 3\n4 5\n"))


@pytest.mark.parametrize("name", [int, "n{}".format, lambda i: "x" * (1 + i), "\xe9 {}".format])
def test_bare_pairs_in_many_blocks(save, edges, monkeypatch, name):
    monkeypatch.setattr(_source, "_BLOCK_LENGTH", 60)
    pairs = [(name(u), name(v)) for u, v in np.random.default_rng(0).integers(40, size=(300, 2)).tolist()]
    path = save("e.csv", table("{1},{0}", "target,source\n", pairs) * 2)
    assert edges(io.read(path, directed=True)) == dict.fromkeys(pairs, 1)


def test_names_that_look_the_same_are_one_node(save):
    content = io.read(save("e.csv", "from,to\nS\xe3o Paulo,Rome\nSa\u0303o\xa0Paulo,ROME\n"))
    assert content.node_ids.tolist() == ["ROME", "Rome", "S\xe3o Paulo"]
    assert "Kept similar names, such as 'Rome' and 'ROME', apart." in content.notes


def test_other_encodings_keep_the_graph_or_are_refused(save, refusal):
    text = "from,to\nZürich,Zärich\n"
    content = io.read(save("e.csv", text.encode("cp1252")))
    assert content.node_ids.tolist() == [r"Z\xe4rich", r"Z\xfcrich"]
    assert any("UTF-8" in note for note in content.notes)
    assert "save it as UTF-8" in refusal(save("e.csv", text.encode("utf-16")))


def test_direction_comes_from_the_flag_only(save, edges):
    path = save("e.txt", "# Directed graph\n1 2\n2 1\n2 3\n3 3\n")
    assert io.read(path).graph.num_edges == 3
    assert edges(io.read(path, directed=True)) == {(1, 2): 1, (2, 1): 1, (2, 3): 1, (3, 3): 1}


@pytest.mark.parametrize(
    "text",
    [
        "1 2 0.5\n2 3 2.0\n2 1 0.5\n",
        "1;2;0,5\n2;3;2\n",
        "from,to,weight\nid,id,N/m\n1,2,0.5\n2,3,2\n",
        "source,target,year,Weight\n1,2,1999,0.5\n2,3,2000,2\n",
        "% sym posweighted\n1 2 .5 1700\n2 3 2 1701\n",
        "1 2 {'weight': 0.5, 'colour': 'red'}\n2 3 {'weight': np.float64(2.0)}\n",
    ],
)
def test_weights(save, edges, text):
    assert edges(io.read(save("e.txt", text))) == {(1, 2): 0.5, (2, 1): 0.5, (2, 3): 2, (3, 2): 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("10 20 1\n20 10 3\n", "'10' to '20' is repeated with different weights, 1 and 3; pass --directed"),
        ("10 20 -1\n", "'10' to '20' has the weight -1"),
    ],
)
def test_unusable_weights_can_be_ignored(save, refusal, edges, text, cause):
    message = refusal(save("g.edges", text))
    assert cause in message and "--unweighted" in message
    assert edges(io.read(save("g.edges", text), weighted=False)) == both_ways([(10, 20)])


def test_spaced_names_with_decimal_commas(save, edges):
    assert edges(io.read(save("e.txt", "a b 1,5\n"), directed=True)) == {("a", "b"): 1.5}


def test_an_edge_of_weight_zero_is_still_an_edge(save, edges):
    assert edges(io.read(save("g.edges", "1 2 0\n"))) == {(1, 2): 0, (2, 1): 0}


def test_bipartite_konect_columns_have_their_own_ids(save, edges):
    content = io.read(save("out.b", "% bip unweighted\n1 1\n2 1\n"))
    assert edges(content) == both_ways([("L1", "R1"), ("L2", "R1")])


@pytest.mark.parametrize(
    "text", ["1 2 3\n4 5 6\n", "1.0 2.0\n4.0 5.0\n", "-1 2\n4 5\n", "0 0 .5\n0 1 .5\n1 0 .5\n1 1 .7\n"]
)
def test_edges_or_points_is_asked(save, refusal, text):
    path = save("data.txt", text)
    assert "--kind graph or --kind points" in refusal(path)
    assert isinstance(io.read(path, kind="points"), io.PointCloud)
    assert isinstance(io.read(path, directed=True), io.GraphFile)


@pytest.mark.parametrize(
    "text", ["person,friend\nann,bob\nbob,cy\n", "from,to\nto,be\nbe,or\n", "1,x\n2,3\n3,4\n"]
)
def test_header_or_first_edge_is_asked(save, refusal, text):
    path = save("e.csv", text)
    assert "line 1" in refusal(path) and "--header or --no-header" in refusal(path)
    assert io.read(path, header=True).graph.num_edges == 2
    assert io.read(path, header=False, kind="graph").graph.num_edges == 3


@pytest.mark.parametrize("counts", ["70 70 4\n", "71 4\n"])
def test_a_line_of_counts_is_skipped_as_a_header(save, refusal, edges, counts):
    path = save("e.txt", table("{} {}", counts))
    assert "pass --header" in refusal(path)
    assert edges(io.read(path, header=True)) == both_ways(PAIRS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table("{} {}") + "7", "line 5, '7', has 1 column"),
        (table("{} {}") + "7 8 9\n", "line 5, '7 8 9', has 3 columns"),
        (table("{},{}") + "7,\n", "line 5, column 2 is empty"),
        (table("{},{}") + "7,NaN\n", "missing value"),
        (table("{},{}") + "Total,4\n", "line 5, column 1: 'Total'"),
        (table("{},{}") * 2 + "Total,4\nMean,2\n", "line 9, column 1: 'Total'"),
        (table("{} {} 0.5") + "7 8 inf\n", "line 5, column 3"),
        (table("{} {}", "# Nodes: 9 Edges: 1000000000000\n"), "truncated"),
        (table("{} {}", "% sym unweighted\n% 5 4 4\n"), "truncated"),
        (table("{},{}", pairs=NAMES) + 'a,"b\nc,d\n', "quote that does not close"),
        (table("{},{}", pairs=NAMES) + "#tag,NA\n", "may be a comment or an edge"),
        (table("{},{}") + "#N/A,7\n", "line 5, column 1: '#N/A' stands for a missing value"),
        (table("{},{}") + "7,#REF!\n", "line 5, column 2: '#REF!' stands for a missing value"),
        (table("{},{}", pairs=NAMES) + "#N/A,NA\n", "line 5, column 1: '#N/A' stands for a missing value"),
        (
            table("{},{}", "from,to\n") + "1.23457E+11,7\n",
            "line 6, column 'from': '1.23457E+11' is an id that has lost",
        ),
        ("0\t747\n1\t4.257\n", "thousands"),
        ("a,0.5\nb,1.5\n", "--kind"),
        (table("{} -> {}"), "calls the two ends source and target"),
        (table("e {} {}"), "calls the two ends source and target"),
        (table("({}, {})"), "punctuation"),
        (table("{}: {}"), "punctuation"),
        ("source,target\n", "no data"),
        ("# nothing\n\n", "empty"),
    ],
)
def test_damage_is_named(save, refusal, text, cause):
    assert cause in refusal(save("e.txt", text))


def test_an_adjacency_matrix_is_not_read_as_edges(save, refusal):
    assert "adjacency matrix" in refusal(save("a.csv", "0,1,0,0\n1,0,1,0\n0,1,0,1\n0,0,1,0\n"), kind="graph")


@pytest.mark.parametrize(
    "last", ["7,x", "7,8.5", "7", "7,8,9", "7,", '7,"8', "7,8_0", "7\n8,9,1", "7,\n8,9", f"7,{2**63}"]
)
def test_damage_far_down_is_found_on_its_line(save, refusal, monkeypatch, last):
    monkeypatch.setattr(_source, "_BLOCK_LENGTH", 500)
    assert "line 1501," in refusal(save("e.csv", "1,2\n" * 1500 + last + "\n" + "1,2\n" * 500))


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    pairs=st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=40),
    separator=st.sampled_from([",", ", ", ";", "\t", " "]),
    cell=st.sampled_from(["{}", '"{}"', "n{}", '"a, ""b"";\t{}"']),
    newline=st.sampled_from(["\n", "\r\n"]),
    block_length=st.sampled_from([1, 30, 10**5]),
    seed=st.integers(0, 99),
)
def test_any_layout_in_any_blocks(
    tmp_path_factory, edges, pairs, separator, cell, newline, block_length, seed
):
    rng = np.random.default_rng(seed)
    lines = [rng.choice(["", "A title"]), separator.join(["Source", "Target"])]
    for pair in pairs:
        lines.append(separator.join(map(cell.format, pair)) + rng.choice(["", separator]))
        lines += rng.choice(["", separator, "# a note"], size=rng.integers(2)).tolist()
    path = tmp_path_factory.getbasetemp() / "any-layout"
    path.write_bytes(newline.join(lines).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_source, "_BLOCK_LENGTH", block_length)
        content = io.read(path, directed=True)
    name = {"n{}": "n{}".format, '"a, ""b"";\t{}"': 'a, "b";\t{}'.format}.get(cell, int)
    assert edges(content) == {(name(u), name(v)): 1 for u, v in pairs}
