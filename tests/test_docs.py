"""The Python in the README and the docs runs as it stands, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
from manual import python_blocks

from sizegen import rpe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL, COOKBOOK = ROOT / "docs" / "tutorial.md", ROOT / "docs" / "cookbook.md"
CODE = {page: "\n".join(python_blocks(page.read_text())) for page in PAGES}


def run(code, page):
    names = {"__name__": "__main__"}
    exec(compile(code, page.name, "exec"), names)
    return names


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE[page] and page not in (TUTORIAL, COOKBOOK)],
    ids=lambda page: page.name,
)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(CODE[page], page)


def test_the_tutorials_model_learns_and_transfers(data_dir, monkeypatch):
    monkeypatch.chdir(data_dir / "meshes")
    assert "100_000" in CODE[TUTORIAL]
    names = run(CODE[TUTORIAL].replace("100_000", "4096"), TUTORIAL)  # to save a minute
    assert min(names["small"], names["large"]) > 0.75
    assert names["result"].transfer == "transfers"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manuals_own_bias_takes_batches():
    blocks = python_blocks((ROOT / "docs" / "attention.md").read_text())
    (block,) = [block for block in blocks if "class Gaussian" in block]
    names = {"rpe": rpe, "torch": torch}
    exec(block[: block.index("\n\n\n")], names)
    points, width = torch.rand(2, 9, 3), torch.rand(4) + 1
    expected = torch.exp(-torch.cdist(points, points)[:, None].square() / width[:, None, None])
    torch.testing.assert_close(
        names["Gaussian"](points, width).block(slice(0, 4), slice(2, 9)), expected[..., :4, 2:]
    )
