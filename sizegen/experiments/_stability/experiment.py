"""The function `stability`, and the errors that each of its cells measures."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Unpack

import torch

from sizegen import domains
from sizegen._graph_matrices import induced_subgraph, to_matrix
from sizegen.domains import Domain, Graphon, Tokens
from sizegen.experiments._model.rpe_choices import Walk, named
from sizegen.experiments._runner import (
    Cell,
    Context,
    Experiment,
    RunOptions,
    machine,
    run,
    several,
    size_cells,
    sorted_alphas,
    sorted_counts,
)
from sizegen.experiments._runner.execute import isolated
from sizegen.experiments._stability import biases
from sizegen.experiments._stability.errors import compare, norm
from sizegen.experiments._stability.result import StabilityResult
from sizegen.rpe import Bias, LowRank

Encoder = Callable[[Tokens], Bias]

_DEFAULT_SIZES = (64, 128, 256, 512, 1024)
_CANDIDATES = ("resistance", "spectral")
_PROBE_SIZE = 32


def stability(
    source: Domain | str | os.PathLike[str] = "smooth",
    *,
    rpe: str | Encoder | None = None,
    limit: Encoder | None = None,
    alpha: float | Iterable[float] | None = None,
    steps: int | Iterable[int] | None = None,
    sizes: Iterable[int] | None = None,
    runs: int = 12,
    **options: Unpack[RunOptions],
) -> StabilityResult:
    """Measures the RMS, largest and diagonal errors of an encoding at each size; rho is minus their slope.

    Without a known limit, a sample is compared with one twice its size that starts with the same tokens; on
    a graphon, their edges are drawn apart. That difference falls at the same rate.

    Args:
        source: A domain, a built-in domain's name, or a file.
        rpe: "walk" (the default for graphs), "shortest-path", "resistance", "spectral", "distance" or "none";
            or your own, as a function from `Tokens` to a `sizegen.rpe.Bias`.
        limit: For your own encoding: a function from `Tokens` to the `Bias` of its limit at those tokens.
            On a graphon, `tokens.points` holds the latent positions.
        alpha: A graphon's sparsity exponents; by default its own.
        steps: Lengths of the walk; by default 3. Each is tried with each alpha.
        sizes: Numbers of tokens. By default they double from 64 to 1,024.
        runs: Independent samples of each size.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    domain = domains.load(source)
    encoder = domain.encodings[0] if rpe is None else rpe
    names = domain.encodings + (_CANDIDATES if "walk" in domain.encodings else ())
    if not callable(encoder) and encoder not in names:
        raise ValueError(
            f"rpe must be one of {', '.join(names)} for {domain.name}, or a function from Tokens to a Bias; "
            f"got {encoder!r}"
        )
    if encoder in _CANDIDATES and isinstance(domain, domains.LargeGraph):
        biases.symmetric_matrix(domain._graph)  # raises here what every cell with an edge would
    if limit is not None and not (callable(encoder) and callable(limit)):
        raise ValueError("limit is a function from Tokens to a Bias, and goes with such a function as rpe")
    if steps is not None and encoder != "walk":
        raise ValueError("steps applies only to the walk encoding")
    if alpha is not None and not isinstance(domain, Graphon):
        raise ValueError(f"alpha applies only to graphons, and {domain.name} is not one")

    alphas: list[Any] = [None]
    if isinstance(domain, Graphon):
        alphas = sorted_alphas(domain._alpha if alpha is None else alpha)
    lengths: list[Any] = [None]
    if encoder == "walk":
        lengths = [Walk().steps] if steps is None else [Walk(k).steps for k in several("steps", steps)]
    experiment = Stability(domain, encoder, limit, machine.parse_device(options.get("device", "cpu")))
    chosen = sorted_counts("sizes", _DEFAULT_SIZES if sizes is None else sizes, least=2)
    most = biases.LARGEST_RESISTANCE // experiment.growth
    if encoder == "resistance" and chosen[-1] > most:
        raise ValueError(f"resistance needs n^2 memory, and takes sizes up to {most:,} here")
    cells = [
        {"alpha": a, "steps": k, **cell} for cell in size_cells(chosen, runs) for a in alphas for k in lengths
    ]
    return run(experiment, cells, **options)


@dataclass
class Stability(Experiment[StabilityResult]):
    result = StabilityResult

    domain: Domain
    encoder: str | Encoder
    limit: Encoder | None
    device: torch.device

    @property
    def growth(self) -> int:
        """The size of the largest sample that a cell draws, over n: 1 where the limit is known."""
        derived = isinstance(self.domain, Graphon) and self.encoder in ("walk", *_CANDIDATES)
        return 1 if derived or self.limit else 2

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "domain": {name: value for name, value in self.domain.settings().items() if name != "alpha"},
            "rpe": self.encoder,
            "reference": "limit" if self.growth == 1 else "larger sample",
        }
        if callable(self.encoder):
            # Trying a user's functions here raises their errors at once, and tells a changed one from the old.
            machine.require_device(self.device)
            probe = self.domain.sample(_PROBE_SIZE, torch.Generator().manual_seed(0))
            functions = [function for function in (self.encoder, self.limit) if function]
            settings["rpe"] = "custom"
            settings["name"] = getattr(self.encoder, "__name__", type(self.encoder).__name__)
            with isolated({}, Context(0, self.device)):
                made = [function(probe.to(self.device)) for function in functions]
                settings["fingerprint"] = [f"{norm(bias, _PROBE_SIZE):.4g}" for bias in made]
        return settings

    @torch.no_grad()
    def measure(self, cell: Cell, context: Context) -> dict[str, Any]:
        domain, n, steps = self._domain(cell), cell["n"], cell["steps"]
        generator = context.generator("tokens", n, cell["run"])
        tokens = domain.sample(self.growth * n, generator)
        if self.growth == 1:
            target = self._limit(domain, tokens, steps)
        else:
            target, tokens = self._encode(tokens, steps), _leading(domain, tokens, n, generator)
        rho = Walk(steps).stability(domain) if self.encoder == "walk" else None
        return compare(self._encode(tokens, steps), target, n) | {"predicted_rho": rho}

    def _domain(self, cell: Cell) -> Domain:
        return self.domain._with_alpha(cell["alpha"]) if isinstance(self.domain, Graphon) else self.domain

    def _encode(self, tokens: Tokens, steps: int) -> Bias:
        if callable(self.encoder):
            return self.encoder(tokens)
        if self.encoder in ("none", "distance"):
            zeros = tokens.features.new_zeros(len(tokens), 1)
            return named(self.encoder).bias(tokens, zeros.new_ones(1, 1)) or LowRank(zeros, zeros)
        assert tokens.graph is not None
        if self.encoder == "walk":
            return biases.Walks(tokens.graph, steps)
        if self.encoder == "shortest-path":
            return biases.Hops(tokens.graph)
        candidate = biases.Resistance if self.encoder == "resistance" else biases.Spectral
        return candidate(tokens.graph)

    def _limit(self, domain: Domain, tokens: Tokens, steps: int) -> Bias:
        if self.limit:
            return self.limit(tokens)
        assert isinstance(domain, Graphon)
        limits = biases.GraphonLimits(domain, tokens)
        if self.encoder == "walk":
            return limits.walks(steps)
        return limits.resistance() if self.encoder == "resistance" else limits.spectral()

    def memory(self, cell: Cell) -> float:
        n = self.growth * cell["n"]
        dense = 40 * n * n if self.encoder == "resistance" else 0  # five float64 matrices
        return Walk().memory(self._domain(cell), n) + dense

    def work(self, cell: Cell) -> float:
        n = self.growth * cell["n"]
        return Walk(cell["steps"] or 1).work(self._domain(cell), n) + 50.0 * cell["n"] ** 2


def _leading(domain: Domain, tokens: Tokens, n: int, generator: torch.Generator) -> Tokens:
    """A sample of size n, made of the first tokens of a larger one."""
    points = None if tokens.points is None else tokens.points[:n]
    if isinstance(domain, Graphon) and points is not None:
        # Shared edges would make even the adjacency matrix look stable.
        return domain._sample_at(points[:, 0].double(), generator)
    graph = tokens.graph
    if graph is not None:
        graph = induced_subgraph(to_matrix(graph), torch.arange(n), graph.directed, graph.device)
    return Tokens(tokens.features[:n], points, graph)
