"""Draws time and memory against the number of tokens. Usage: plot_scaling.py BENCHMARKS.json FIGURE.png"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from sizegen.experiments._results import figures

COLORS = ("tab:green", "tab:blue", "tab:orange", "tab:gray", "tab:purple")
SMALLEST_MEGABYTES = 0.1  # the count of resident pages is no finer


def read_curves(run):
    """{(method, passes): [(tokens, seconds, megabytes), ...]}"""
    curves = defaultdict(list)
    for benchmark in run["benchmarks"]:
        if curve := benchmark["extra_info"].get("curve"):
            megabytes = max(benchmark["extra_info"]["megabytes"], SMALLEST_MEGABYTES)
            curves[curve["method"], curve["passes"]].append(
                (curve["tokens"], benchmark["stats"]["min"], megabytes)
            )
    return curves


def draw(curves, machine):
    colors = dict(zip(dict.fromkeys(method for method, _ in curves), COLORS, strict=False))
    with figures.styled() as figure:
        figure.set_size_inches(9, 3.9)
        time, memory = figure.subplots(1, 2)
        for (method, passes), points in curves.items():
            tokens, *columns = zip(*sorted(points), strict=True)
            for axes, values in zip((time, memory), columns, strict=True):
                axes.loglog(
                    tokens,
                    values,
                    "o-" if passes == "forward" else "s--",
                    color=colors[method],
                    markersize=3.5,
                    linewidth=2 if method.startswith("sizegen") else 1,
                    label=method if passes == "forward" else None,
                )
        time.set(xlabel="Tokens", ylabel="Seconds")
        memory.set(xlabel="Tokens", ylabel="Memory added, MB")
        time.legend(loc="lower right")
        figure.suptitle(
            "Pooled attention with a distance bias, d = 16: forward (solid), and with backward (dashed)\n"
            "{cpu[brand_raw]}, {sizegen[instruction_set]}, {sizegen[threads]} threads".format(**machine),
            fontsize="medium",
        )
    return figure


if __name__ == "__main__":
    source, destination = map(Path, sys.argv[1:])
    run = json.loads(source.read_text())
    if curves := read_curves(run):
        destination.write_bytes(figures.encode(draw(curves, run["machine_info"]), "png"))
        print(f"Drew {destination}")
