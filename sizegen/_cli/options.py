"""The options that commands share, each declared once.

An experiment's command is a function under `@experiment` that returns a `Result`. A parameter annotated with
one of the dataclasses here stands for all of that class's options.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from sizegen._cli.output import finish, say

if TYPE_CHECKING:
    from sizegen.domains import Domain
    from sizegen.experiments import Result, RunOptions

Json = Annotated[bool, Option("--json", help="Print only JSON.")]
Sizes = Annotated[str | None, Option(metavar="N,N,...", help="Numbers of tokens, such as 256,1024.")]
Runs = Annotated[int, Option(help="Independent runs of each size.")]
Rpe = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="none, distance, walk or shortest-path. By default distance for points and walk for graphs.",
    ),
]
Steps = Annotated[int | None, Option(metavar="K", help="Length of the random walk.  [default: 3]")]
Cap = Annotated[float, Option(help="Spectral norm of every weight matrix.")]
ReferenceSize = Annotated[
    int | None, Option(metavar="N", help="Compare with a sample of N tokens instead of the continuous model.")
]
Backend = Annotated[str, Option(metavar="NAME", help="auto, cpu, triton or reference.")]

SourceName = Annotated[
    str | None,
    typer.Argument(
        metavar="SOURCE",
        help="A surface (torus, sphere), a graphon (smooth, blocks, constant), or a file with a mesh, "
        "a point cloud or a graph.",
    ),
]
Kind = Annotated[
    str | None, Option("--kind", metavar="KIND", help="What the file holds: graph, mesh or points.")
]
Directed = Annotated[bool, Option("--directed", help="The file is a graph with directed edges.")]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether the file's first row names its columns.")
]
Unweighted = Annotated[bool, Option("--unweighted", help="Ignore the file's edge weights.")]


def integers(option: str, text: str | None) -> list[int] | None:
    """The value of a comma-separated option such as `--sizes`."""
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes whole numbers and commas, as in 256,1024; got {text!r}") from None


def reals(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes numbers and commas, as in 0.5,0.75; got {text!r}") from None


@dataclasses.dataclass(frozen=True)
class Run:
    seed: Annotated[int, Option(help="The same seed gives the same records.")] = 0
    device: Annotated[str, Option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu"
    out: Annotated[
        str | None,  # as a Path, an empty string would be the current folder
        Option(
            metavar="DIR", help="Result folder, resumed or extended if it exists. By default under results/."
        ),
    ] = None
    workers: Annotated[int | None, Option(metavar="N", help="Run cells on N local Dask workers.")] = None
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run cells on a Dask cluster that you trust.")
    ] = None
    json: Json = False

    def options(self) -> "RunOptions":
        return {
            "seed": self.seed,
            "device": self.device,
            "out": self.out,
            "under": "results",
            "workers": self.workers,
            "scheduler": self.scheduler,
            "progress": not self.json,
        }


@dataclasses.dataclass(frozen=True)
class Source:
    source: SourceName = None
    alpha: Annotated[
        float | None, Option(metavar="A", help="A graphon's sparsity: degrees grow as n^A.  [default: 1]")
    ] = None
    kind: Kind = None
    directed: Directed = False
    header: Header = None
    unweighted: Unweighted = False

    def load(self, run: Run, default: str = "torus") -> "Domain":
        from sizegen import domains

        source = default if self.source is None else self.source
        domain = domains.load(
            source,
            alpha=self.alpha,
            kind=self.kind,
            directed=self.directed,
            header=self.header,
            weighted=not self.unweighted,
        )
        for note in () if run.json else domain.notes:
            say(f"{domain.name}: {note}", stderr=True)
        return domain


def experiment(function: Callable[..., "Result"]) -> Callable[..., None]:
    """Makes a command of a function that takes `run: Run` and returns a result, which is then shown."""
    declared = inspect.signature(function).parameters
    groups = {name: p.annotation for name, p in declared.items() if p.annotation in (Run, Source)}
    own = [parameter for name, parameter in declared.items() if name not in groups]
    shared = [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own + shared]

    def command(**arguments: Any) -> None:
        gathered = {
            name: group(**{field.name: arguments.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        finish(function(**arguments, **gathered), gathered["run"].json)

    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command
