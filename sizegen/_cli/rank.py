from typing import TYPE_CHECKING, Annotated

from typer import Option

from sizegen._cli import options

if TYPE_CHECKING:
    from sizegen.experiments import Result


@options.experiment
def rank(
    run: options.Run,
    ranks: Annotated[
        str | None, Option(metavar="R,R,...", help="Query-key ranks, up to 8.  [default: 1,2,8]")
    ] = None,
    sizes: Annotated[
        str | None,
        Option(metavar="M,M,...", help="Numbers of training sequences.  [default: 64,256,1024,4096]"),
    ] = None,
    lengths: Annotated[
        str | None, Option(metavar="N,N,...", help="Tokens in a sequence.  [default: 4,16,64]")
    ] = None,
    runs: options.Runs = 3,
    rpe: Annotated[str, Option(metavar="NAME", help="none or distance.")] = "none",
    cap: Annotated[float, Option(help="Largest spectral norm of the query-key matrix.")] = 8.0,
    train_steps: Annotated[int, Option(metavar="N", help="Optimiser steps in each fit.")] = 60,
) -> "Result":
    """Set a rank-dependent generalisation bound beside measurements.

    For one attention layer of limited rank and norms: the bound on its Rademacher complexity, an estimate
    from fitting random signs, and the gap between test and training loss.
    """
    from sizegen import experiments

    return experiments.rank(
        ranks=options.integers("--ranks", ranks),
        sizes=options.integers("--sizes", sizes),
        lengths=options.integers("--lengths", lengths),
        runs=runs,
        rpe=rpe,
        cap=cap,
        train_steps=train_steps,
        **run.options(),
    )
