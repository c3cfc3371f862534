import shlex
from pathlib import Path
from typing import Annotated

import typer

from sizegen._cli import options
from sizegen._cli.output import say, show_result


def plot(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A result folder, finished or not.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .png, .pdf or .svg file.  [default: DIR/figure.png]"),
    ] = None,
    json: options.Json = False,
) -> None:
    """Redraw a result folder's figure from its records."""
    from sizegen import experiments

    show_result(experiments.plot(folder, out), json)
    if not json:
        say(f"The figure is in {shlex.quote(str(out or folder / 'figure.png'))}")
