"""Graph encodings are computed once where they fit the budget, and never outlive their graph."""

import gc
import weakref

import pytest
import torch
from dense_oracle import features, random_edges

import sizegen
from sizegen import rpe
from sizegen.rpe import _shortest_path

NODES = 100


@pytest.fixture
def panels(monkeypatch, no_cache):
    """Weak references to the storage of each hop panel made. The budget holds two."""
    made, hop_panel = [], _shortest_path.hop_panel

    def recorded(*arguments):
        panel = hop_panel(*arguments)
        made.append(weakref.ref(panel.untyped_storage()))
        return panel

    monkeypatch.setattr(_shortest_path, "hop_panel", recorded)
    sizegen.set_cache_budget(2 * NODES**2)
    return made


def new_graph():
    return sizegen.Graph(random_edges([0, 40, NODES]), NODES)


def train_step(graph, columns=6, **options):
    table = torch.randn(1, columns, requires_grad=True)
    output = sizegen.attention(*features((), 1, NODES, NODES), bias=rpe.ShortestPath(graph, table), **options)
    output.sum().backward()


def test_reused_across_layers_and_steps(panels):
    graph = new_graph()
    for _ in range(3):
        train_step(graph)
    assert len(panels) == 1


def test_each_cap_and_segmentation_has_its_own_entry(panels):
    graph = new_graph()
    train_step(graph)
    train_step(graph, columns=9)
    train_step(graph, ptr=torch.tensor([0, 40, NODES]))
    assert len(panels) == 3


def test_least_recently_used_goes_first(panels):
    graphs = [new_graph() for _ in range(3)]
    for index in (0, 1, 0, 2):
        train_step(graphs[index])
    assert [panel() is not None for panel in panels] == [True, False, True]


def test_freed_with_its_graph(panels):
    train_step(new_graph())
    gc.collect()
    assert [panel() for panel in panels] == [None]


def test_nothing_is_kept_past_the_budget(panels):
    sizegen.set_cache_budget(NODES**2 - 1)
    graph = new_graph()
    train_step(graph)
    assert [panel() for panel in panels] == [None, None]


def test_made_in_inference_mode_and_used_for_training(panels):
    with torch.inference_mode():
        edges = random_edges([0, NODES])
        graph = sizegen.Graph(edges, NODES, weight=torch.ones(edges.shape[1], dtype=torch.float64))
        sizegen.attention(*features((), 1, NODES, NODES), bias=rpe.ShortestPath(graph, torch.ones(1, 6)))
    train_step(graph)
    assert len(panels) == 1


def test_the_running_total_follows_evictions_and_deaths(panels):
    graphs = [new_graph() for _ in range(3)]
    for graph in graphs:
        train_step(graph)
    del graphs[2], graph
    gc.collect()
    train_step(graphs[0])  # takes the room of the one that died
    assert [panel() is not None for panel in panels] == [False, True, False, True]
