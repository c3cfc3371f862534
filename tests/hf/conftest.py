import sys
from pathlib import Path

import pytest

import sizegen

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="package")
def transformers():
    """It imports PyPI's `kernels`, which this repository's folder hides when `python -m` puts the root first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sorted(sys.path, key=lambda folder: Path(folder).resolve() == ROOT))
        module = pytest.importorskip("transformers")
        sizegen.hf.register()
        yield module
