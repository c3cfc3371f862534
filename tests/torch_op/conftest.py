import functools
import sys
from pathlib import Path

import pytest

from sizegen._ops import encodings

sys.path.append(str(Path(__file__).parents[1] / "attention"))  # for dense_oracle


@pytest.fixture
def panels_made(monkeypatch):
    """The name of the function behind each graph panel that is computed."""
    made = []

    def recorded(make, *arguments, **options):
        made.append(make.__name__)
        return make(*arguments, **options)

    for name in ("hop_panel", "walk_panel"):
        monkeypatch.setattr(encodings, name, functools.partial(recorded, getattr(encodings, name)))
    return made
