from typing import TYPE_CHECKING, Annotated

from typer import Option

from sizegen._cli import options

if TYPE_CHECKING:
    from sizegen.experiments import Result


@options.experiment
def stability(
    run: options.Run,
    source: options.SourceName = None,
    alpha: Annotated[
        str | None, Option(metavar="A,A,...", help="A graphon's sparsity: degrees grow as n^A.  [default: 1]")
    ] = None,
    steps: Annotated[str | None, Option(metavar="K,K,...", help="Lengths of the walk.  [default: 3]")] = None,
    rpe: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="walk (the default for graphs), shortest-path, resistance, spectral, distance or none.",
        ),
    ] = None,
    sizes: options.Sizes = None,
    runs: options.Runs = 12,
    kind: options.Kind = None,
    directed: options.Directed = False,
    header: options.Header = None,
    unweighted: options.Unweighted = False,
) -> "Result":
    """Estimate rho, the rate at which an encoding approaches its limit.

    The RMS, largest and diagonal errors are measured on samples of SOURCE, the smooth graphon by default, for
    each alpha and walk length. Sizes double from 64 to 1,024.
    """
    from sizegen import experiments

    return experiments.stability(
        sizes=options.integers("--sizes", sizes),
        alpha=options.reals("--alpha", alpha),
        steps=options.integers("--steps", steps),
        source=options.Source(source, None, kind, directed, header, unweighted).load(run, "smooth"),
        rpe=rpe,
        runs=runs,
        **run.options(),
    )
