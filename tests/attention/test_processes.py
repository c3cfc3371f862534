"""Graphs, encodings and modules across copies and processes; and what the extensions link."""

import copy
import io
import pickle
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import dense_oracle as oracle
import pytest
import torch
import torch.distributed as dist
from op_scenes import ENCODINGS, Scene, assert_near, attend

import sizegen
from sizegen import _native


def saved_and_loaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIERS = pytest.mark.parametrize(
    "copier",
    [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing)), saved_and_loaded],
    ids=["deepcopy", "pickle", "torch.save"],
)


def graph_model():
    torch.manual_seed(0)
    encodings = [sizegen.nn.ShortestPath(2, 4), sizegen.nn.RandomWalk(2, (1, 2)), sizegen.nn.Radial(2, 1.0)]
    model = sizegen.nn.Transformer(3, 8, 2, num_heads=2, encodings=encodings, cap=1.0, rank=3)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def graph_batch(seed):
    torch.manual_seed(seed)
    bounds = [0, 5 + seed, 20 + 3 * seed]
    edges, points = oracle.random_edges(bounds), torch.rand(bounds[-1], 3)
    graph = sizegen.Graph(edges, bounds[-1], weight=edges.sum(0) + 1.0, directed=seed % 2 == 1)
    return {"x": points, "points": points, "graph": graph, "ptr": torch.tensor(bounds)}


@COPIERS
def test_copies_of_encodings_and_their_graphs(copier):
    scene = Scene(43, segments=3)
    features, tensors, graphs = scene.arguments
    bias = sum(ENCODINGS[name](own, graphs) for name, own in tensors.items())
    expected = attend(*scene.arguments, **scene.options)
    assert torch.equal(sizegen.attention(*features, bias=copier(bias), **scene.options), expected)
    scene.check(attend(features, tensors, copier(graphs), **scene.options))


@COPIERS
def test_copies_of_modules_that_have_trained(copier):
    model, batch = graph_model(), graph_batch(1)
    model(**batch).sum().backward()
    assert torch.equal(copier(model)(**copier(batch)), model(**batch))
    heads, x = sizegen.nn.MultiheadAttention(3, 1, backend="cpu"), batch["x"]
    assert torch.equal(copier(heads)(x, x, x)[0], heads(x, x, x)[0])


class Batches(torch.utils.data.Dataset):
    """Graphs go to the workers and come back; the workers also make some, and attend over them."""

    def __init__(self):
        self.model, self.stored = graph_model(), graph_batch(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        batch = graph_batch(index) if index else self.stored
        return batch, self.model(**batch).detach()


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_data_loader_workers(method, workers):
    batches = Batches()
    expected = [
        batches[index][1] for index in range(4)
    ]  # so the threads and the cache are in use at the fork
    loader = torch.utils.data.DataLoader(
        batches, batch_size=None, num_workers=workers, multiprocessing_context=method, timeout=300
    )
    for (batch, in_worker), output in zip(loader, expected, strict=True):
        assert_near(in_worker, output)
        assert torch.equal(batches.model(**batch), output)


def train(model, ranks):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimiser.zero_grad()
        (sum(model(**graph_batch(2 * step + rank)).square().mean() for rank in ranks) / len(ranks)).backward()
        optimiser.step()


def train_one_rank(rank, folder):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=5), world_size=2, rank=rank)
    model = graph_model()
    train(torch.nn.parallel.DistributedDataParallel(model), [rank])
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_distributed_data_parallel_equals_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(train_one_rank, (tmp_path,), nprocs=2)
    model = graph_model()
    train(model, [0, 1])
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), model.state_dict())


@pytest.mark.parametrize("name", ["_attention_cpu", "_graph_cpu", "_graph_cuda"])
def test_extensions_do_not_depend_on_the_torch_they_were_built_under(name):
    if name == "_graph_cuda" and _native.why_missing(name):
        pytest.skip("built without nvcc")
    path = _native.load(name).__file__
    code = (
        "import importlib.util as util, sys\n"
        f"util.module_from_spec(util.spec_from_file_location({name!r}, {path!r}))\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(path).anchor)
    if sys.platform == "linux" and shutil.which("readelf"):
        dynamic = subprocess.check_output(
            ["readelf", "--wide", "--dynamic", "--dyn-syms", "--demangle", path], text=True
        )
        assert "(NEEDED)" in dynamic
        needs = [line for line in dynamic.splitlines() if "(NEEDED)" in line or " UND " in line]
        assert not [line for line in needs if any(word in line for word in ("torch", "c10", " at::", "gomp"))]
