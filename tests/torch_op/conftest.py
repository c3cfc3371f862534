import functools
import sys
from pathlib import Path

import pytest
import torch

import sizegen
from sizegen._ops import encodings

sys.path.append(str(Path(__file__).parents[1] / "attention"))  # for dense_oracle


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def panels_made(monkeypatch):
    """The name of the function behind each graph panel that is computed."""
    made = []

    def recorded(make, *arguments):
        made.append(make.__name__)
        return make(*arguments)

    for name in ("hop_panel", "walk_panel"):
        monkeypatch.setattr(encodings, name, functools.partial(recorded, getattr(encodings, name)))
    return made


@pytest.fixture
def no_cache():
    budget = sizegen.set_cache_budget(0)
    yield
    sizegen.set_cache_budget(budget)
