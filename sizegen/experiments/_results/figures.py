"""The look that all figures share, and the log-log plot that most of them are."""

import contextlib
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from sizegen._messages import printable
from sizegen.experiments._results.fits import PowerLaw, mean_interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TITLE_WIDTH = 60  # characters; a longer line runs off the figure
_STYLE: dict[str, Any] = {
    "figure.figsize": (6.0, 4.2),
    "figure.constrained_layout.use": True,
    "savefig.dpi": 200,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": "medium",
    "grid.color": "0.92",
    "legend.frameon": False,
    "legend.fontsize": "small",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


def _style() -> contextlib.AbstractContextManager[None]:
    from matplotlib import style

    return style.context(["default", "tableau-colorblind10", _STYLE])


@contextlib.contextmanager
def styled() -> Iterator["Figure"]:
    """An empty figure, with the style in force. It needs no display and leaves pyplot alone."""
    from matplotlib.figure import Figure

    with _style():
        yield Figure()


def encode(figure: "Figure", file_format: str) -> bytes:
    image = io.BytesIO()
    with _style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a file name in another script
        figure.savefig(image, format=file_format)
    return image.getvalue()


def plain(text: str) -> str:
    """A user's text, such as a file name, as Matplotlib must be given it to show it as it is."""
    return textwrap.fill(printable(text), _TITLE_WIDTH).replace("$", r"\$")


def colors() -> Iterator[str]:
    """The style's colours, the most distinct first."""
    return itertools.cycle(f"C{index}" for index in (0, 1, 3, 4, 5, 2, 8, 7, 6, 9))


def draw_curve(
    axes: "Axes", samples: Mapping[int, Sequence[float]], fit: PowerLaw | None, label: str, color: str = "C0"
) -> None:
    """Each run as a faint dot, each size's mean with its interval, and the fitted line, on log-log axes."""
    axes.set_xscale("log")
    mark_sizes(axes, sorted(samples))
    axes.set_yscale("log" if any(max(values) > 0 for values in samples.values()) else "linear")
    for n, values in samples.items():
        axes.plot([n] * len(values), values, ".", color=color, alpha=0.25, markersize=4, markeredgewidth=0)
        if len(values) > 2 and (interval := mean_interval(values)):  # with two runs it would fill the axes
            axes.plot([n, n], interval, color=color, linewidth=1.2)
    sizes = np.array(list(samples))
    means = [np.mean(values) for values in samples.values()]
    axes.plot(sizes, means, "o", color=color, markersize=4.5, label=f"{label}, slope {fit}" if fit else label)
    if fit:
        axes.plot(sizes, fit(sizes), color=color, linewidth=1.2)


def mark_sizes(axes: "Axes", sizes: Sequence[int]) -> None:
    """Ticks at the sizes themselves, from the largest down, leaving out those whose labels would collide."""
    ticks, spacing = [sizes[-1]], (sizes[-1] / sizes[0]) ** (1 / 7)
    for n in reversed(sizes[:-1]):
        if ticks[-1] / n >= spacing:
            ticks.append(n)
    axes.set_xticks(ticks, [f"{n:,}" for n in ticks])
    axes.set_xticks(sizes, [""] * len(sizes), minor=True)


def draw_guide(axes: "Axes", fit: PowerLaw, slope: float, label: str = "", linestyle: str = "--") -> None:
    """A line of the given slope from the fit's first point. Its height means nothing."""
    sizes = np.array([fit.sizes[0], fit.sizes[-1]])
    heights = fit(sizes[0]) * (sizes / sizes[0]) ** slope
    label = f"$n^{{{exponent_text(slope)}}}$ {label}".strip()
    axes.plot(sizes, heights, linestyle=linestyle, color="0.35", linewidth=1, label=label)


def exponent_text(exponent: float) -> str:
    fraction = Fraction(exponent).limit_denominator(12)
    return str(fraction) if math.isclose(fraction, exponent) else f"{exponent:.3g}"
