from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from sizegen._cli import options

if TYPE_CHECKING:
    from sizegen.experiments import Result


@options.experiment
def transfer(
    run: options.Run,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="blocks-0.2, blocks-0.5, or a TU data set's folder.")
    ] = "blocks-0.2",
    sizes: options.Sizes = None,
    runs: Annotated[int, Option(help="Independent trainings for each encoding.")] = 5,
    rpe: Annotated[
        str | None, Option(metavar="NAME,...", help="none, walk or shortest-path.  [default: all three]")
    ] = None,
    steps: options.Steps = None,
    training_steps: Annotated[int, Option(help="Adam steps, on batches of 64 graphs.")] = 600,
    test_samples: Annotated[
        int | None, Option(metavar="N", help="Graphs of each size.  [default: 100]")
    ] = None,
) -> "Result":
    """Train a graph classifier at the smallest size, and test it at all.

    The built-in tasks tell two block models apart, at sizes 64 to 512; their names give the mean edge
    probability. A data set is trained on its smallest half and tested on its largest tenth.
    """
    from sizegen import experiments

    return experiments.transfer(
        source,
        sizes=options.integers("--sizes", sizes),
        runs=runs,
        rpe=None if rpe is None else rpe.split(","),
        steps=steps,
        training_steps=training_steps,
        test_samples=test_samples,
        **run.options(),
    )
