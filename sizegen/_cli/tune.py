import math
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import sizegen
from sizegen._cli.options import Json
from sizegen._cli.output import say, show_json

if TYPE_CHECKING:
    from sizegen._cli.tune_inputs import Inputs
    from sizegen.rpe import Bias

_DTYPES = {"bfloat16": "bfloat16", "float16": "float16", "float32": "float32", "tf32": "float32"}  # as stored
_ENCODINGS: dict[str, Callable[["Inputs"], "Bias"]] = {
    "distance": lambda x: sizegen.rpe.Distance(x.points(), x.trained()),
    "radial": lambda x: sizegen.rpe.Radial(x.points(), x.trained(16), 1.0),
    "offset": lambda x: sizegen.rpe.Offset(x.trained(257)),
    "low-rank": lambda x: sizegen.rpe.LowRank(x.trained(x.tokens, 16), x.trained(x.tokens, 16, scale=0.25)),
    "shortest-path": lambda x: sizegen.rpe.ShortestPath(x.graph(), x.trained(18)),
    "random-walk": lambda x: sizegen.rpe.RandomWalk(x.graph(), x.trained(1, scale=0.01)),
}


def tune(
    encodings: Annotated[
        str,
        Option(
            metavar="LIST",
            help=f"With commas between: none, {', '.join(_ENCODINGS)}, or a sum in your model's order, such as "
            "distance+offset.",
        ),
    ] = "distance",
    tokens: Annotated[int, Option(metavar="N", help="Of the timed calls.")] = 16_384,
    heads: Annotated[int, Option(metavar="H", help="Over the whole batch.")] = 8,
    head_size: Annotated[int, Option(metavar="E", help="Of queries and keys.")] = 64,
    value_size: Annotated[int | None, Option(metavar="E", help="By default, the head size.")] = None,
    dtype: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(_DTYPES)}.")] = "bfloat16",
    pool: Annotated[bool, Option("--pool", help='For calls with pool="mean".')] = False,
    causal: Annotated[bool, Option("--causal", help="Time causal calls.")] = False,
    dropout: Annotated[bool, Option("--dropout", help="For calls with dropout.")] = False,
    seconds: Annotated[
        float, Option(metavar="S", help="For each encoding, after which no new tiling is tried.")
    ] = 240,
    json: Json = False,
) -> None:
    """Find the fastest tiles on this GPU, and store them for sizegen.attention.

    Each candidate is checked against the reference before it is timed. The winners serve every length, for this
    chip, dtype, head size, encoding, pooling and dropout.
    """
    sums = [_names(text) for text in encodings.split(",")]
    dtype = dtype.lower()
    if dtype not in _DTYPES:
        raise ValueError(f"--dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")

    import torch

    from sizegen._attention import attention, resolve_backend, tuner, usable_device
    from sizegen._checks import require_count, require_positive
    from sizegen._cli.tune_inputs import Inputs

    sizes = [require_count("--head-size", head_size, maximum=256)] * 2
    sizes.append(head_size if value_size is None else require_count("--value-size", value_size, maximum=256))
    require_count("--tokens", tokens, maximum=2**24)
    require_count("--heads", heads, maximum=2**16)
    require_positive("--seconds", seconds)
    stored_as, device = getattr(torch, _DTYPES[dtype]), usable_device("triton")
    resolve_backend("triton", device, stored_as)
    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    options: dict[str, Any] = {
        "pool": "mean" if pool else None,
        "is_causal": causal,
        "dropout_p": 0.1 * dropout,
    }

    def tune_sum(names: list[str]) -> Any:
        inputs = Inputs(tokens, heads, device)
        query, key, value = (inputs.trained(tokens, size, dtype=stored_as) for size in sizes)
        parts = [_ENCODINGS[name](inputs) for name in names]
        bias = sum(parts[1:], parts[0]) if parts else None
        return tuner()(
            lambda: attention(query, key, value, bias=bias, backend="triton", **options),
            inputs.leaves,
            seconds,
        )

    found = {}
    for names in sums:
        name, tuned = "+".join(names) or "none", tune_sum(names)
        found[name] = tuned._asdict() | {
            "tilings": {
                which: tiling and tiling._asdict() for which, tiling in tuned.tilings._asdict().items()
            },
            "before": [own if own < math.inf else None for own in tuned.before],
            "file": str(tuned.file),
        }
        if not json:
            _show(name, tuned)
    if json:
        show_json(found)


def _names(text: str) -> list[str]:
    names = [name.strip().lower().replace("_", "-") for name in text.split("+")]
    if names != ["none"] and not set(names) <= _ENCODINGS.keys():
        raise ValueError(f"--encodings takes none, {', '.join(_ENCODINGS)}, or sums of them; got {text!r}")
    return [] if names == ["none"] else names


def _show(name: str, tuned: Any) -> None:
    say(
        f"{name} on {tuned.chip}: {tuned.timed} timings{'' if tuned.finished else ', until the time ran out'}",
        "bold",
    )
    for which, before, after in zip(("forward", "backward"), tuned.before, tuned.after, strict=True):
        say(f"  {which:<9} {1000 * before:.3f} ms before, {1000 * after:.3f} ms now")
    for which, tiling in tuned.tilings._asdict().items():
        if tiling is not None:
            say(f"  {which:<9} {tiling.outer} x {tiling.inner}, {tiling.warps} warps, {tiling.stages} stages")
    for reason in tuned.refused:
        say(f"  Refused {reason}", "yellow")
    say(f"  Stored in {shlex.quote(str(tuned.file))}")
