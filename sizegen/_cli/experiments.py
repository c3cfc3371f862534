"""A command for each function of `sizegen.experiments`.

That package loads on first use, which takes seconds, so a command parses its lists before it names the package.
"""

import math
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import sizegen
from sizegen._cli.options import Json, Reading, Run, grouped, numbers
from sizegen._cli.output import finish, say, show_result

if TYPE_CHECKING:
    from sizegen.domains import Domain

_SOURCE = (
    "A surface (torus, sphere), a graphon (smooth, blocks, constant), or a file with a mesh, a point cloud "
    "or a graph."
)
_ALPHA = "A graphon's sparsity: degrees grow as n^A.  [default: 1]"
_RPE = "none, distance, walk or shortest-path. By default distance for points and walk for graphs."

SourceName = Annotated[str | None, Argument(metavar="SOURCE", help=_SOURCE)]
Sizes = Annotated[str | None, Option(metavar="N,N,...", help="Numbers of tokens, such as 256,1024.")]
Runs = Annotated[int, Option(metavar="N", help="Independent runs of each size.")]
Steps = Annotated[int | None, Option(metavar="K", help="Length of the random walk.  [default: 3]")]
TrainSteps = Annotated[int, Option(metavar="N", help="Optimiser steps for each model.")]


@dataclass(frozen=True)
class Source:
    source: SourceName = None
    alpha: Annotated[float | None, Option(metavar="A", help=_ALPHA)] = None

    def load(self, reading: Reading, run: Run, default: str = "torus") -> "Domain":
        name = default if self.source is None else self.source
        domain = sizegen.domains.load(name, alpha=self.alpha, **reading.keywords())
        for note in () if run.json else domain.notes:
            say(f"{domain.name}: {note}", stderr=True)
        return domain


@dataclass(frozen=True)
class Model:
    rpe: Annotated[str | None, Option(metavar="NAME", help=_RPE)] = None
    steps: Steps = None
    cap: Annotated[float, Option(metavar="X", help="Spectral norm of every weight matrix.")] = 1.0


@dataclass(frozen=True)
class Ascent:
    restarts: Annotated[int, Option(metavar="N", help="Random models that each ascent starts from.")] = 3
    ascent_steps: Annotated[
        int, Option(metavar="N", help="Gradient steps at each cap: 1, 4, 16 and so on, up to --cap.")
    ] = 30


@dataclass(frozen=True)
class Evaluation:
    reference_size: Annotated[
        int | None,
        Option(metavar="N", help="Compare with a sample of N tokens instead of the continuous model."),
    ] = None
    backend: Annotated[str, Option(metavar="NAME", help="auto, cpu, triton or reference.")] = "auto"


@grouped
def sweep(
    *,
    sizes: Sizes = None,
    runs: Runs = 12,
    radius: Annotated[
        float | None,
        Option(metavar="R", help="A point sees only those this near; shapes lie in the unit ball."),
    ] = None,
    error: Annotated[
        float | None, Option(metavar="E", help="Say how many points bring the RMS error down to this.")
    ] = None,
    model: Model,
    evaluation: Evaluation,
    source: Source,
    reading: Reading,
    run: Run,
) -> None:
    """Measure how a model's error falls with the number of tokens.

    The error is the distance between a random, norm-capped model's output on n sampled tokens and on the
    whole of SOURCE, a torus by default. Sizes double from 256 to 131,072 (1,048,576 on a GPU),
    or less on costly graphs. The same model with uniform attention is the control.
    """
    if error is not None and not 0 < error < math.inf:
        raise ValueError(f"--error must be positive and finite, not {error}")
    size_list = numbers("--sizes", sizes, int)
    result = sizegen.experiments.sweep(
        sizes=size_list,
        source=source.load(reading, run),
        runs=runs,
        radius=radius,
        **asdict(model) | asdict(evaluation),
        **run.keywords(),
    )
    if error is None:
        return finish(result, run.json)
    tokens = result.tokens_for(error)
    answer = f"An RMS error of {error:g} takes about {tokens or 0:,} tokens."
    unknown = (
        "No size is given for --error: it needs sigma, which only new sweeps of independent points have."
    )
    return finish(result, run.json, {"tokens_for_error": tokens}, answer if tokens else unknown)


@grouped
def worst_case(
    *,
    sizes: Sizes = None,
    runs: Runs = 16,
    model: Model,
    depth: Annotated[int, Option(metavar="K", help="Attention layers.")] = 1,
    ascent: Ascent,
    evaluation: Evaluation,
    source: Source,
    reading: Reading,
    run: Run,
) -> None:
    """Measure how the worst model's error falls with size.

    For each sample of SOURCE, a torus by default, gradient ascent finds the norm-capped weights that take its
    output farthest from the whole domain's. Sizes double from 16 to 1,024. The paper's Figure 3 has
    --runs 100 --reference-size 10000, which wants a GPU.
    """
    size_list = numbers("--sizes", sizes, int)
    result = sizegen.experiments.worst_case(
        sizes=size_list,
        source=source.load(reading, run),
        runs=runs,
        depth=depth,
        **asdict(model) | asdict(ascent) | asdict(evaluation),
        **run.keywords(),
    )
    finish(result, run.json)


@grouped
def vary(
    *,
    factor: Annotated[
        str, Argument(metavar="FACTOR", help="depth, dimension, measure, sampler or sharpness.")
    ],
    values: Annotated[str | None, Option(metavar="V,V,...", help="The factor's values.")] = None,
    sizes: Sizes = None,
    runs: Runs = 12,
    residual: Annotated[bool, Option("--residual", help="For depth: each layer adds to its input.")] = False,
    growth: Annotated[float, Option(metavar="G", help="For sharpness: L is the value times n^G.")] = 0.0,
    model: Model,
    ascent: Ascent,
    source: Source,
    reading: Reading,
    run: Run,
) -> None:
    """Repeat worst-case over a factor of the theorem.

    depth is the number of layers (1,2,3,4), on SOURCE. Three take no SOURCE, and change a cube: its
    dimension (1,2,4,8); its measure, a density u^V that thins towards one face (0,2,8); or its sampler, a
    Markov chain of correlation V (0,0.5,0.9). Sizes are 32, 128 and 512. sharpness is the Lipschitz constant
    L of the logits (1,4,16,64), on a square or on SOURCE, at sizes up to 8,192.
    """
    value_list = numbers("--values", values, float if factor in ("sampler", "sharpness") else int)
    size_list = numbers("--sizes", sizes, int)
    result = sizegen.experiments.vary(
        factor,
        values=value_list,
        sizes=size_list,
        source=None if (source, reading) == (Source(), Reading()) else source.load(reading, run),
        runs=runs,
        residual=residual,
        growth=growth,
        **asdict(model) | asdict(ascent),
        **run.keywords(),
    )
    finish(result, run.json)


@grouped
def stability(
    *,
    source: SourceName = None,
    sizes: Sizes = None,
    runs: Runs = 12,
    rpe: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="walk (the default for graphs), shortest-path, resistance, spectral, distance or none.",
        ),
    ] = None,
    steps: Annotated[str | None, Option(metavar="K,K,...", help="Lengths of the walk.  [default: 3]")] = None,
    alpha: Annotated[str | None, Option(metavar="A,A,...", help=_ALPHA)] = None,
    reading: Reading,
    run: Run,
) -> None:
    """Estimate how fast an encoding approaches its limit.

    That rate is the paper's rho. The RMS, largest and diagonal errors are measured on samples of SOURCE, the
    smooth graphon by default, for each alpha and walk length. Sizes double from 64 to 1,024.
    """
    size_list = numbers("--sizes", sizes, int)
    alpha_list = numbers("--alpha", alpha, float)
    step_list = numbers("--steps", steps, int)
    result = sizegen.experiments.stability(
        sizes=size_list,
        alpha=alpha_list,
        steps=step_list,
        source=Source(source).load(reading, run, default="smooth"),
        rpe=rpe,
        runs=runs,
        **run.keywords(),
    )
    finish(result, run.json)


@grouped
def probe(
    *,
    alpha: Annotated[
        str | None, Option(metavar="A,A,...", help="Degrees grow as n^A.  [default: 1,0.75,0.6,0.5,0.4]")
    ] = None,
    steps: Steps = None,
    sizes: Sizes = None,
    runs: Runs = 12,
    run: Run,
) -> None:
    """Find how sparse a graph may be before attention stops converging.

    The output is the share of attention that a node gives to its own block of two, with the walk encoding as
    the only logit. Uniform attention cannot give it. Sizes double from 256 to 2,048.
    """
    alpha_list = numbers("--alpha", alpha, float)
    size_list = numbers("--sizes", sizes, int)
    result = sizegen.experiments.probe(
        alpha=alpha_list,
        steps=steps,
        sizes=size_list,
        runs=runs,
        **run.keywords(),
    )
    finish(result, run.json)


@grouped
def gap(
    *,
    sizes: Annotated[
        str | None, Option(metavar="N,N,...", help="Points in a training cloud.  [default: 16,64,256]")
    ] = None,
    samples: Annotated[
        str | None, Option(metavar="M,M,...", help="Numbers of training clouds.  [default: 8,64,512]")
    ] = None,
    test_size: Annotated[int, Option(metavar="N", help="Points in a test cloud.")] = 4096,
    runs: Runs = 4,
    cap: Annotated[float, Option(metavar="X", help="Largest spectral norm of a weight matrix.")] = 4.0,
    train_steps: TrainSteps = 300,
    run: Run,
) -> None:
    """Measure the gap between training on small clouds and testing on large ones.

    The paper's model learns the radius of a torus's tube from M clouds of N points.
    """
    size_list = numbers("--sizes", sizes, int)
    sample_list = numbers("--samples", samples, int)
    result = sizegen.experiments.gap(
        sizes=size_list,
        samples=sample_list,
        test_size=test_size,
        runs=runs,
        cap=cap,
        train_steps=train_steps,
        **run.keywords(),
    )
    finish(result, run.json)


@grouped
def transfer(
    *,
    source: Annotated[
        str, Argument(metavar="SOURCE", help="blocks-0.2, blocks-0.5, or a TU or OGB data set's folder.")
    ] = "blocks-0.2",
    sizes: Sizes = None,
    runs: Annotated[int, Option(metavar="N", help="Independent trainings for each encoding.")] = 5,
    rpe: Annotated[
        str | None, Option(metavar="NAME,...", help="none, walk or shortest-path.  [default: all three]")
    ] = None,
    steps: Steps = None,
    train_steps: TrainSteps = 600,
    test_samples: Annotated[
        int | None, Option(metavar="N", help="Graphs of each size.  [default: 100]")
    ] = None,
    run: Run,
) -> None:
    """Train a classifier on small graphs, and test on large ones.

    The built-in tasks tell two block models apart, at sizes 64 to 512; their names give the mean edge
    probability. A data set is trained on its smallest half and tested on its largest tenth.
    """
    size_list = numbers("--sizes", sizes, int)
    result = sizegen.experiments.transfer(
        source,
        sizes=size_list,
        runs=runs,
        rpe=None if rpe is None else [name.strip() for name in rpe.split(",")],
        steps=steps,
        train_steps=train_steps,
        test_samples=test_samples,
        **run.keywords(),
    )
    finish(result, run.json)


@grouped
def rank(
    *,
    ranks: Annotated[
        str | None, Option(metavar="R,R,...", help="Query-key ranks.  [default: 1, 2 and the width]")
    ] = None,
    sizes: Annotated[
        str | None,
        Option(metavar="M,M,...", help="Numbers of training sequences.  [default: 64,256,1024,4096]"),
    ] = None,
    lengths: Annotated[
        str | None, Option(metavar="N,N,...", help="Tokens in a sequence.  [default: 4,16,64]")
    ] = None,
    runs: Runs = 3,
    rpe: Annotated[str, Option(metavar="NAME", help="none or distance.")] = "none",
    cap: Annotated[float, Option(metavar="X", help="Largest norm of the query-key matrix.")] = 8.0,
    norm: Annotated[
        str, Option(metavar="NAME", help="That norm: spectral, frobenius, 2,1 or 1,1.")
    ] = "spectral",
    width: Annotated[int, Option(metavar="D", help="Numbers in a token.")] = 8,
    train_steps: TrainSteps = 60,
    run: Run,
) -> None:
    """Set a rank-dependent bound beside measurements.

    For one attention layer of limited rank and norms: the bound on its Rademacher complexity, an estimate
    from fitting random signs, and the gap between test and training loss.
    """
    rank_list = numbers("--ranks", ranks, int)
    size_list = numbers("--sizes", sizes, int)
    length_list = numbers("--lengths", lengths, int)
    result = sizegen.experiments.rank(
        ranks=rank_list,
        sizes=size_list,
        lengths=length_list,
        runs=runs,
        rpe=rpe,
        cap=cap,
        norm=norm,
        width=width,
        train_steps=train_steps,
        **run.keywords(),
    )
    finish(result, run.json)


@grouped
def plateau(
    *,
    task: Annotated[str, Argument(metavar="TASK", help="simple, modp or kgram.")] = "simple",
    difficulties: Annotated[
        str | None, Option(metavar="D,D,...", help="The task's omega, p or k.  [default: 2,4,8; kgram 1,2,3]")
    ] = None,
    sizes: Annotated[
        str | None, Option(metavar="N,N,...", help="Training lengths.  [default: 8,16,32,64]")
    ] = None,
    test_length: Annotated[int, Option(metavar="N", help="The longest test length.")] = 2048,
    runs: Runs = 2,
    train_steps: TrainSteps = 800,
    run: Run,
) -> None:
    """Train on short sequences, and test on long ones."""
    difficulty_list = numbers("--difficulties", difficulties, int)
    size_list = numbers("--sizes", sizes, int)
    result = sizegen.experiments.plateau(
        task,
        difficulties=difficulty_list,
        sizes=size_list,
        test_length=test_length,
        runs=runs,
        train_steps=train_steps,
        **run.keywords(),
    )
    finish(result, run.json)


def plot(
    folder: Annotated[str, Argument(metavar="DIR", help="A result folder, finished or not.")],
    out: Annotated[
        str | None, Option(metavar="FILE", help="A .png, .pdf or .svg file.  [default: DIR/figure.png]")
    ] = None,
    json: Json = False,
) -> None:
    """Redraw a result folder's figure from its records."""
    show_result(sizegen.experiments.plot(folder, out), json)
    if not json:
        say(f"The figure is in {shlex.quote(out or str(Path(folder, 'figure.png')))}")
