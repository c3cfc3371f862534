from typing import TYPE_CHECKING

from sizegen._cli import options

if TYPE_CHECKING:
    from sizegen.experiments import Result


@options.experiment
def sweep(
    source: options.Source,
    run: options.Run,
    sizes: options.Sizes = None,
    runs: options.Runs = 12,
    rpe: options.Rpe = None,
    steps: options.Steps = None,
    cap: options.Cap = 1.0,
    reference_size: options.ReferenceSize = None,
    backend: options.Backend = "auto",
) -> "Result":
    """Measure how a model's error falls with the number of tokens.

    The error is the distance between a random, norm-capped model's output on n sampled tokens and on the
    whole of SOURCE, a torus by default. Sizes double from 256 to 131,072 (1,048,576 on a GPU),
    or less on costly graphs.
    """
    from sizegen import experiments

    return experiments.sweep(
        sizes=options.integers("--sizes", sizes),
        source=source.load(run),
        runs=runs,
        rpe=rpe,
        steps=steps,
        cap=cap,
        reference_size=reference_size,
        backend=backend,
        **run.options(),
    )
