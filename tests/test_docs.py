"""The Python in the README and the docs runs as it stands, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

from sizegen import rpe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def python_blocks(page):
    """A block that needs the reader's own files or cluster is marked `py` instead."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(python_blocks(page)), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manuals_own_bias_takes_batches():
    (block,) = [block for block in python_blocks(ROOT / "docs" / "attention.md") if "class Gaussian" in block]
    names = {"rpe": rpe, "torch": torch}
    exec(block[: block.index("\n\n\n")], names)
    points, width = torch.rand(2, 9, 3), torch.rand(4) + 1
    expected = torch.exp(-torch.cdist(points, points)[:, None].square() / width[:, None, None])
    torch.testing.assert_close(
        names["Gaussian"](points, width).block(slice(0, 4), slice(2, 9)), expected[..., :4, 2:]
    )
