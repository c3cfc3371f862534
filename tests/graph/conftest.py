import pytest

from sizegen import _native
from sizegen._graph import cuda, devices


@pytest.fixture(params=["cpu", "cuda-on-host", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Each set of kernels in turn. "cuda-on-host" runs the CUDA sources on CPU tensors."""
    if request.param != "cuda-on-host":
        return request.param
    if reason := _native.why_missing("_graph_cuda"):
        pytest.skip(reason)
    monkeypatch.setitem(devices.KERNELS, "cpu", lambda _: cuda)
    return "cpu"
