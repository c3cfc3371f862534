"""The options that commands share, each declared once.

Under `@grouped`, a parameter annotated with a dataclass stands for all of that class's options.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from sizegen._paths import NewFolderIn

if TYPE_CHECKING:
    from sizegen.experiments import RunOptions

Number = TypeVar("Number", int, float)

Json = Annotated[bool, Option("--json", help="Print only JSON.")]


def numbers(option: str, text: str | None, kind: type[Number]) -> list[Number] | None:
    """The value of a comma-separated option such as `--sizes`."""
    try:
        return None if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        wanted = (
            "whole numbers and commas, as in 2,4" if kind is int else "numbers and commas, as in 0.5,0.75"
        )
        raise ValueError(f"{option} takes {wanted}; got {text!r}") from None


@dataclasses.dataclass(frozen=True)
class Run:
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same records.")] = 0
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

    def keywords(self) -> "RunOptions":
        return {
            "seed": self.seed,
            "device": self.device,
            "out": NewFolderIn("results") if self.out is None else self.out,
            "workers": self.workers,
            "scheduler": self.scheduler,
            "progress": not self.json,
        }


@dataclasses.dataclass(frozen=True)
class Reading:
    kind: Annotated[
        str | None, Option("--kind", metavar="KIND", help="What the file holds: graph, mesh or points.")
    ] = None
    directed: Annotated[bool, Option("--directed", help="The file is a graph with directed edges.")] = False
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the file's first row names its columns.")
    ] = None
    unweighted: Annotated[bool, Option("--unweighted", help="Ignore the file's edge weights.")] = False
    columns: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="A table's coordinates, by name or from 1, as in 1,2,3. For raw float32, the row length.",
        ),
    ] = None
    key: Annotated[str | None, Option(metavar="NAME", help="The array in an NPZ or HDF5 file.")] = None

    def keywords(self) -> dict[str, Any]:
        given = dataclasses.asdict(self)
        return {"weighted": not given.pop("unweighted"), **given}


def grouped(function: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of the function's dataclass parameters, and hands the function the dataclasses."""
    declared = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in declared.items() if dataclasses.is_dataclass(p.annotation)
    }
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, own in declared.items()
        for parameter in (inspect.signature(own.annotation).parameters.values() if name in groups else [own])
    ]

    def command(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{f.name: arguments.pop(f.name) for f in dataclasses.fields(group)})
        function(**arguments)

    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command
