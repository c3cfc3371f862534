import dataclasses
from collections.abc import Mapping

import typer

from sizegen._cli.options import Json
from sizegen._cli.output import say, show_json


def doctor(json: Json = False) -> None:
    """Show which back ends work here, and why the others do not.

    Each one that runs is checked against float64. The exit status is 1 only if one gives wrong results.
    """
    from sizegen.doctor import diagnose

    found = diagnose()
    if json:
        show_json(dataclasses.asdict(found))
    else:
        say(", ".join(f"{name} {version}" for name, version in found.versions.items()))
        say(f"CPU: {found.instruction_set or 'no compiled kernels'}, {found.threads} threads")
        say(f"GPUs: {', '.join(found.gpus) or 'none'}")
        _show_states("Attention back ends", found.backends, found.errors)
        _show_states("Graph kernels", found.graph_kernels, {})
    if not found.healthy:
        raise typer.Exit(1)


def _show_states(heading: str, states: Mapping[str, bool | str], errors: Mapping[str, float]) -> None:
    say(heading, "bold")
    for name, state in states.items():
        if state is True:
            accuracy = f", within {errors[name]:.0e} of float64" if name in errors else ""
            say(f"  {name:<10} works{accuracy}", "green")
        else:
            say(f"  {name:<10} no: {state}")
