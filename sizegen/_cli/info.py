from typing import Annotated

from typer import Argument

from sizegen._cli.options import Json, Reading, grouped
from sizegen._cli.output import say, show_json


@grouped
def info(
    file: Annotated[str, Argument(metavar="FILE", help="A mesh, points, a graph, or a TU or OGB folder.")],
    reading: Reading,
    json: Json = False,
) -> None:
    """Show what a file holds, and what was dropped or assumed."""
    from sizegen import io

    facts = io.describe(io.read(file, **reading.keywords()))
    if json:
        show_json(facts)
        return
    notes = facts.pop("notes")
    say(file, "bold")
    for name, value in facts.items():
        say(f"  {name.replace('_', ' '):<18} {_spell(value)}")
    for note in notes:
        say(note)


def _spell(value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.7g}"
        case dict():
            return "; ".join(f"{count:,} of class {label}" for label, count in value.items())
    return str(value)
