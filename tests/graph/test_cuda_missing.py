"""Graphs on a GPU that cannot run the CUDA kernels."""

import gc
import os
import subprocess
import sys
import warnings
import weakref

import graph_cases as cases
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import sizegen
from sizegen import _native, doctor, rpe
from sizegen._graph import Graph, cuda, devices
from sizegen._graph.adjacency import Adjacency
from sizegen._graph.panels import hop_panel, walk_panel

pytestmark = pytest.mark.filterwarnings("ignore:distances and walks:RuntimeWarning")


class Remote(torch.Tensor):
    """Values on the "meta" device. As on a GPU, they have no `numpy()`, and do not mix with the CPU's."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device="meta"
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if op is not torch.ops.aten.copy_.default:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            assert len({tensor.device for tensor in tensors if tensor.ndim}) <= 1, f"{op} mixes devices"
        stays = kwargs.get("device") != torch.device("cpu")
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        result = op(*tree_map_only(cls, lambda tensor: tensor.held, args), **kwargs)
        if op._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, cls, result) if stays else result


class MetaHoldsValues(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if Remote in types or (kwargs or {}).get("device") == torch.device("meta"):
            return Remote.__torch_dispatch__(op, types, args, kwargs)
        return op(*args, **kwargs or {})


@pytest.fixture
def no_nvcc(monkeypatch):
    """As installed without nvcc, in a process that has not yet looked."""
    monkeypatch.setitem(sys.modules, "sizegen._graph_cuda", None)
    caches = _native._import, devices._gpu_kernels
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, no_nvcc, monkeypatch):
    if request.param == "cuda":
        yield "cuda"
        return
    monkeypatch.setitem(devices.KERNELS, "meta", devices.KERNELS["cuda"])
    with MetaHoldsValues():
        yield "meta"


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(devices, "_STAGED_ENTRIES", 20_000)


def test_one_warning_gives_the_cause_and_the_way_out(gpu):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in (3, 4):
            graph = Graph([[0, 1], [1, 2]], n).to(gpu)
            graph.shortest_paths()
            walk_panel(graph._adjacency, range(n), (2,), None)
    (warning,) = caught
    for words in ("computed on the CPU", "_graph_cuda cannot be loaded", "put nvcc on PATH"):
        assert words in str(warning.message)


@pytest.mark.parametrize("name", ["one-node", "no-edges", "weighted", "directed"])
def test_distances(name, gpu, small_slabs):
    matrix = cases.case(name)
    graph = Graph.from_scipy(matrix).to(gpu)
    hops = graph.shortest_paths()
    assert (hops.device, hops.dtype, hops.is_contiguous()) == (graph.device, torch.int32, True)
    np.testing.assert_array_equal(hops.cpu(), cases.distances(matrix, range(matrix.shape[0])))


@pytest.mark.parametrize("both_ways", [True, False])
def test_panels_are_laid_out_as_the_cuda_kernels_would(both_ways, gpu, small_slabs):
    matrix, segments = cases.small_graphs([5, 0, 40, 301, 2, 33], both_ways=both_ways, seed_of_weights=0)
    adjacency, rows = Graph.from_scipy(matrix).to(gpu)._adjacency, range(7, 347)
    hops, defined, size = cases.within_segments(cases.distances(matrix, rows), rows, segments)
    for cap, dtype in [(3, torch.uint8), (300, torch.int32)]:
        panel = hop_panel(adjacency, rows, cap, segments)
        assert (panel.device, panel.dtype, panel.stride()) == (adjacency.device, dtype, (304, 1))
        np.testing.assert_array_equal(panel.cpu().numpy()[defined], cases.capped(hops, cap)[defined])
    panel = walk_panel(adjacency, rows, (3, 0, 3), segments)
    assert (panel.device, panel.stride()[1:]) == (adjacency.device, (304, 1))
    for slot, k in zip(panel.cpu().numpy(), (3, 0, 3), strict=True):
        walks = cases.within_segments(cases.walks(matrix, rows, k), rows, segments)[0]
        cases.assert_walks_close(slot[defined], (size * walks)[defined], k)


def test_an_edge_across_segments_never_reaches_the_cpu_kernels(gpu):
    adjacency = Graph([[0, 1], [1, 2]]).to(gpu)._adjacency
    with pytest.raises(ValueError, match=r"edge \(0, 1\) crosses"):
        hop_panel(adjacency, range(1), 2, torch.tensor([0, 1, 3]))


def test_a_graph_is_copied_once_and_the_copy_goes_with_it(gpu, monkeypatch):
    graph, copies, move = Graph.from_scipy(cases.path(9)).to(gpu), [], Adjacency.to

    def recorded(adjacency, device):
        moved = move(adjacency, device)
        copies.append(weakref.ref(moved.out_nodes))
        return moved

    monkeypatch.setattr(Adjacency, "to", recorded)
    graph.shortest_paths()
    walk_panel(Adjacency(*graph._adjacency), range(9), (2,), None)
    (copy,) = copies
    assert copy() is not None
    del graph
    gc.collect()
    assert copy() is None


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "in-blocks"])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_and_walk_powers(place, cached, no_nvcc, monkeypatch, request):
    """The README's first example. CPU tensors take the GPU's way to the graph kernels."""
    if not cached:
        request.getfixturevalue("no_cache")
    n = 300
    inputs = [
        torch.randn(3, 4, n, 16),
        torch.rand(n, 3),
        torch.randn(4),
        torch.randn(4, 10),
        torch.randn(4, 1),
    ]
    edges = torch.randint(n, (2, 2 * n))

    def results(device):
        graph = Graph(edges.to(device), n)
        tensors = [tensor.to(device).requires_grad_() for tensor in inputs]
        qkv, points, weight, table, walk_weight = tensors
        bias = rpe.Distance(points, weight) + rpe.ShortestPath(graph, table)
        pooled = sizegen.attention(*qkv, bias=bias + rpe.RandomWalk(graph, walk_weight), pool="mean")
        gradients = torch.autograd.grad(pooled.square().sum(), tensors)
        return [tensor.cpu() for tensor in (pooled, *gradients, graph.walk_power(3).to_dense())]

    expected = results("cpu")
    monkeypatch.setitem(devices.KERNELS, "cpu", devices.KERNELS["cuda"])
    with pytest.warns(RuntimeWarning, match="computed on the CPU"):
        torch.testing.assert_close(results(place), expected)


def test_rocm_is_not_told_to_install_nvcc(no_nvcc, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    reason = cuda.why_unavailable(torch.device("cuda:0"))
    assert "ROCm" in reason and "nvcc" not in reason


def test_the_doctor_names_the_slower_way(no_nvcc, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    reason = doctor._why_no_graph_kernels("cuda")
    assert "put nvcc on PATH" in reason and "use the CPU kernels" in reason


def test_the_installed_module_says_when_cuda_cannot_start():
    """In a process of its own, because the simulator may have taken the driver's place in this one."""
    if reason := _native.why_missing("_graph_cuda"):
        pytest.skip(reason)
    folder = os.path.dirname(_native.load("_graph_cuda").__file__)
    program = f"import sys; sys.path.append({folder!r}); import _graph_cuda; print(_graph_cuda.probe(0)[0])"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    error = subprocess.check_output([sys.executable, "-c", program], env=hidden, text=True).strip()
    assert error in ("cudaErrorInsufficientDriver", "cudaErrorNoDevice", "cudaErrorStubLibrary")
