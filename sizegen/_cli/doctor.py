import dataclasses
from json import dumps

import typer

from sizegen._cli import options
from sizegen._cli.output import say


def doctor(json: options.Json = False) -> None:
    """Show which back ends work here, and why the others do not.

    Each one that runs is checked against float64. The exit status is 1 only if one gives wrong results.
    """
    from sizegen.doctor import diagnose

    found = diagnose()
    if json:
        print(dumps(dataclasses.asdict(found), indent=2))
    else:
        say(", ".join(f"{name} {version}" for name, version in found.versions.items()))
        say(f"CPU: {found.instruction_set or 'no compiled kernels'}, {found.threads} threads")
        say(f"GPUs: {', '.join(found.gpus) or 'none'}")
        for heading, states in (
            ("Attention back ends", found.backends),
            ("Graph kernels", found.graph_kernels),
        ):
            say(heading, "bold")
            for name, state in states.items():
                if state is True:
                    error = found.errors.get(name) if states is found.backends else None
                    say(
                        f"  {name:<10} works" + (f", within {error:.0e} of float64" if error else ""), "green"
                    )
                else:
                    say(f"  {name:<10} no: {state}")
    if not found.healthy:
        raise typer.Exit(1)
