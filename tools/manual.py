"""MkDocs hooks, and the way that the tests find a page's code.

Pages link to each other as files of the repository, so they read as well there as on the site. The hooks bring
the files outside docs/ into the site, and point the links at them.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
OUTSIDE = {  # each file's place on the site
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "tools/gpu_sim/README.md": "simulator.md",
    **{f"examples/{path.name}": f"examples/{path.stem}.md" for path in ROOT.glob("examples/*.py")},
}
_CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?!https?:)([^)#]+)", re.DOTALL)


def python_blocks(markdown: str) -> list[str]:
    """A block that needs the reader's own files or cluster is marked `py` instead."""
    return re.findall(r"^```python\n(.*?)^```", markdown, re.MULTILINE | re.DOTALL)


def on_files(files: Any, config: Any) -> Any:
    from mkdocs.structure.files import File  # the tests import this module without MkDocs

    for source, place in OUTSIDE.items():
        text = (ROOT / source).read_text()
        if source.endswith(".py"):
            text = f"# {source}\n\n```python\n{text}```\n"
        files.append(File.generated(config, place, content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    place = page.file.src_uri
    source = next((source for source, own in OUTSIDE.items() if own == place), f"docs/{place}")

    def moved(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), match[1]))
        target = OUTSIDE.get(target, posixpath.relpath(target, "docs"))
        return f"]({posixpath.relpath(target, posixpath.dirname(place) or '.')}"

    # GitHub needs a bar escaped in a table's code too, and Python-Markdown would show the backslash.
    markdown = re.sub(r"^\|.*", _without_escapes_in_code, markdown, flags=re.MULTILINE)
    return _CODE_OR_LINK.sub(moved, markdown)


def _without_escapes_in_code(row: re.Match[str]) -> str:
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])
