"""The function `audit`: from its arguments to samplers and cells."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

from torch import Tensor

from sizegen._checks import require_count, require_positive
from sizegen.domains import Domain, LargeGraph
from sizegen.experiments._audit import calling
from sizegen.experiments._audit.measurement import REFERENCE_GROWTH, Audit
from sizegen.experiments._audit.result import AuditResult
from sizegen.experiments._audit.sampling import Sampler, Source, as_domain, token_count
from sizegen.experiments._runner import RunOptions, run, run_numbers, size_cells, sorted_counts
from sizegen.experiments._runner.loop import check_machine

_TRAINING_DRAWS = 4  # for each of the target size: they are the cheaper and the noisier ones


def audit(
    model: Callable[..., Tensor],
    domain: Source | Sequence[Source],
    *,
    inputs: calling.Inputs | None = None,
    tolerance: float | None = None,
    sizes: Iterable[int] | None = None,
    runs: int = 16,
    reference_size: int | None = None,
    train_size: int | None = None,
    target_size: int | None = None,
    probes: int | None = None,
    metric: str = "distance",
    replacement: bool = True,
    **options: Unpack[RunOptions],
) -> AuditResult:
    """Measures whether a model's output holds from one input size to another, and whether it settles at all.

    A module runs in evaluation mode, without gradients and on its own device, and is left as it was.

    Args:
        model: A module or function that maps one sample to a tensor whose shape does not depend on n.
        domain: A `domains.Domain`, a built-in domain's name or a file, whose points are scaled to the unit
            ball; a `Graph`; or an `(N, c)` array, whose rows become `tokens.points` as they are. Or a list of
            those: each is compared with itself, and distances are the RMS over them.
        inputs: Makes the model's arguments from `domains.Tokens`: one value, a tuple, or a dict of keywords.
            By default a `sizegen.nn.Transformer` is given what it reads, and any other model the `Tokens`.
        tolerance: The move of the mean output that still counts as transfer, by default the scatter at
            `train_size`. The n at which the mean error falls to it is estimated too.
        sizes: Numbers of tokens, for the verdict on convergence. By default they double from 32 to 1,024.
        runs: Independent samples of each size, and four times as many of `train_size`.
        reference_size: The reference is the mean output on 8 samples of this size. By default that is 4
            times the largest size; but a `Graph`, or a cloud no larger than that, is taken whole.
        train_size: The number of tokens that the model was trained on. With `target_size`, it adds `result.transfer`.
        target_size: The number of tokens to compare that with. The model must run at both.
        probes: For a model with one output a token: so many fixed tokens stand first in every sample, and
            their rows are compared. Distances are the RMS over them.
        metric: "distance" is Euclidean. With "predictions", for a classifier's scores, `transfer` and
            `tolerance` are about the share of predictions that change.
        replacement: With False, a sample of a cloud or a graph has no token twice.
        **options: `seed`, `device`, `out`, `workers`, `scheduler` and `progress`; see `RunOptions`.
    """
    if not callable(model) or not (inputs is None or callable(inputs)):
        raise TypeError("model must be a module or a function, and inputs a function of Tokens")
    spaces = [as_domain(given) for given in (domain if isinstance(domain, list | tuple) else [domain])]
    if not spaces:
        raise ValueError("domain is an empty list")
    tolerance = None if tolerance is None else require_positive("tolerance", tolerance)
    if metric not in ("distance", "predictions"):
        raise ValueError(f"metric must be 'distance' or 'predictions', got {metric!r}")
    if metric == "predictions" and (tolerance or 0) >= 1:
        raise ValueError(f"tolerance is a share of the predictions, so it must be below 1, not {tolerance}")
    probes = 0 if probes is None else require_count("probes", probes)

    fewest = min(filter(None, map(token_count, spaces)), default=None)
    if fewest is not None and probes > fewest:
        raise ValueError(f"probes must be at most the domain's {fewest:,} tokens, not {probes:,}")
    most = None if replacement else fewest
    chosen = sorted_counts("sizes", _default_sizes(probes, most) if sizes is None else sizes, probes + 2)
    transfer_sizes = _transfer_sizes(train_size, target_size, probes)
    samplers = [
        Sampler(space, index, probes, bool(replacement), *_reference(space, chosen[-1], reference_size))
        for index, space in enumerate(spaces)
    ]
    asked = {"each of sizes": chosen[-1] + 1, "reference_size": reference_size or 0}
    for name, size in (asked | {f"{at}_size": n for at, n in transfer_sizes.items()}).items():
        if most is not None and size > most:
            bound = "below" if name == "each of sizes" else "at most"
            raise ValueError(f"without replacement, {name} must be {bound} the domain's {most:,} tokens")

    options["device"] = device = calling.device_of(model, options.get("device"))
    experiment = Audit(
        model,
        inputs,
        samplers,
        device,
        tolerance=tolerance,
        by_predictions=metric == "predictions",
        transfer_sizes=transfer_sizes,
        smallest_size=chosen[0],
        reference_is_given=reference_size is not None,
    )
    cells = size_cells(chosen, runs) + _transfer_cells(transfer_sizes, runs)
    # The settings try the model on large samples here, before the runner's own check and even for a cluster.
    if options.get("scheduler") is None:
        check_machine(experiment, cells, device)
    else:
        check_machine(experiment, [{"trial": True, "n": max(experiment.trial_sizes)}], device)
    result = run(experiment, cells, **options)
    if not result.records:
        raise RuntimeError(f"the model failed on every sample: {result.failures[0].reason}")
    return result


def _default_sizes(probes: int, most: int | None) -> list[int]:
    """Probes are at most a quarter of a sample, and a sample without replacement at most half of its domain."""
    first = max(32, 1 << (4 * probes - 1).bit_length())
    if most is not None:
        first = max(probes + 2, min(first, most // 16))
    sizes = [first << doublings for doublings in range(max(4, (1024 // first).bit_length()))]
    return [n for n in sizes if most is None or 2 * n <= most] or [first]


def _reference(domain: Domain, largest: int, given: int | None) -> tuple[int, bool]:
    """Its size, and whether it is the whole domain."""
    size = require_count("reference_size", REFERENCE_GROWTH * largest if given is None else given)
    count = token_count(domain)
    if given is None and count is not None and (isinstance(domain, LargeGraph) or count <= size):
        return count, True
    if size <= largest:
        raise ValueError(f"reference_size must be larger than every size, got {size} and {largest}")
    return size, False


def _transfer_sizes(train: int | None, target: int | None, probes: int) -> dict[str, int]:
    if train is None and target is None:
        return {}
    if train is None or target is None:
        raise ValueError("give both train_size and target_size, or neither")
    sizes = {
        at: require_count(f"{at}_size", n, probes + 1) for at, n in (("train", train), ("target", target))
    }
    if train == target:
        raise ValueError(f"train_size and target_size must differ, but both are {train:,}")
    return sizes


def _transfer_cells(sizes: dict[str, int], runs: int) -> list[dict[str, Any]]:
    draws = {"train": _TRAINING_DRAWS, "target": 1}
    return [
        {"at": at, "n": n, "run": draws[at] * run + draw}
        for run in run_numbers(runs)
        for at, n in sizes.items()
        for draw in range(draws[at])
    ]
