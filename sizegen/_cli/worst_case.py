from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from sizegen._cli import options

if TYPE_CHECKING:
    from sizegen.experiments import Result

Restarts = Annotated[int, Option(help="Random models that each ascent starts from.")]
AscentSteps = Annotated[int, Option(help="Gradient steps at each cap: 1, 4, 16 and so on, up to --cap.")]


@options.experiment
def worst_case(
    source: options.Source,
    run: options.Run,
    sizes: options.Sizes = None,
    runs: options.Runs = 16,
    rpe: options.Rpe = None,
    steps: options.Steps = None,
    cap: options.Cap = 1.0,
    depth: Annotated[int, Option(metavar="K", help="Attention layers.")] = 1,
    restarts: Restarts = 3,
    ascent_steps: AscentSteps = 30,
    reference_size: options.ReferenceSize = None,
    backend: options.Backend = "auto",
) -> "Result":
    """Measure how the worst model's error falls with the number of tokens.

    For each sample of SOURCE, a torus by default, gradient ascent finds the norm-capped weights that take its
    output farthest from the whole domain's. Sizes double from 16 to 1,024. The paper's Figure 3 has
    --runs 100 --reference-size 10000, which wants a GPU.
    """
    from sizegen import experiments

    return experiments.worst_case(
        sizes=options.integers("--sizes", sizes),
        source=source.load(run),
        runs=runs,
        rpe=rpe,
        steps=steps,
        cap=cap,
        depth=depth,
        restarts=restarts,
        ascent_steps=ascent_steps,
        reference_size=reference_size,
        backend=backend,
        **run.options(),
    )


@options.experiment
def vary(
    factor: Annotated[str, typer.Argument(metavar="FACTOR", help="depth, dimension, measure or sampler.")],
    source: options.Source,
    run: options.Run,
    values: Annotated[str | None, Option(metavar="V,V,...", help="The factor's values.")] = None,
    sizes: options.Sizes = None,
    runs: options.Runs = 12,
    rpe: options.Rpe = None,
    steps: options.Steps = None,
    cap: options.Cap = 1.0,
    restarts: Restarts = 3,
    ascent_steps: AscentSteps = 30,
) -> "Result":
    """Repeat worst-case over something that the theorem depends on.

    depth is the number of layers (1,2,3,4), on SOURCE. The others take no SOURCE, and change a cube: its
    dimension (1,2,4,8); its measure, a density u^V that thins towards one face (0,2,8); or its sampler, a
    Markov chain of correlation V (0,0.5,0.9). Sizes are 32, 128 and 512.
    """
    from sizegen import experiments

    return experiments.vary(
        factor,
        values=(options.reals if factor == "sampler" else options.integers)("--values", values),
        sizes=options.integers("--sizes", sizes),
        source=None if source == options.Source() else source.load(run),
        runs=runs,
        rpe=rpe,
        steps=steps,
        cap=cap,
        restarts=restarts,
        ascent_steps=ascent_steps,
        **run.options(),
    )
