"""Every public name and signature, as public_interface.txt lists them.

A line that changes or goes breaks users' code, unless it only gains an optional argument. After adding to the
interface, run this file with Python to write the list again.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import typing
from pathlib import Path

import sizegen

LISTING = Path(__file__).with_name("public_interface.txt")
OPERATORS = {"__add__", "__call__", "__getitem__", "__iter__", "__len__"}


def public_modules(module=sizegen):
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not found.name.startswith("_") and found.name != "kernels":
            yield from public_modules(importlib.import_module(f"{module.__name__}.{found.name}"))


def exports(module):
    """Those of `__all__`; without that, whatever the module itself defines."""
    defined = [name for name, x in vars(module).items() if getattr(x, "__module__", None) == module.__name__]
    things = {name: getattr(module, name) for name in sorted(getattr(module, "__all__", defined))}
    return {name: x for name, x in things.items() if name[0] != "_" and not inspect.ismodule(x)}


def members(thing):
    """What a class and its bases in sizegen define, apart from the fields that its constructor shows."""
    bases = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("sizegen")]
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    names = {name for base in bases for name in vars(base)} - {*fields, *getattr(thing, "_fields", ())}
    return {name: getattr(thing, name) for name in sorted(names) if name[0] != "_" or name in OPERATORS}


def describe(name, thing):
    if typing.is_typeddict(thing):
        return f"{name}{{{', '.join(thing.__annotations__)}}}"
    if inspect.isclass(thing) and issubclass(thing, Exception):  # users catch these, and never make them
        return f"{name}: {thing.__base__.__name__}"
    if not callable(thing):
        return name
    parameters = inspect.signature(thing).parameters.values()
    bare = [own.replace(annotation=own.empty) for own in parameters if own.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def member_lines(thing):
    return [f"    .{describe(*member)}" for member in members(thing).items()]


def listing():
    """A class with a public base names that, and lists only what it adds."""
    for module in public_modules():
        yield module.__name__
        things = exports(module)
        for name, thing in things.items():
            base = next((x for x in getattr(thing, "__mro__", ())[1:] if x in things.values()), None)
            yield f"  {describe(name, thing)}" + (f": {base.__name__}" if base else "")
            yield from (line for line in member_lines(thing) if line not in member_lines(base))


def test_names_and_signatures_are_as_listed():
    assert list(listing()) == LISTING.read_text().splitlines()


def test_modules_classes_and_functions_have_docstrings():
    things = {}
    for module in public_modules():
        things[module.__name__] = module
        for name, thing in exports(module).items():
            things[f"{module.__name__}.{name}"] = thing
            things |= {
                f"{name}.{key}": x for key, x in members(thing).items() if key[0] != "_" and callable(x)
            }
    assert [name for name, thing in things.items() if not inspect.getdoc(thing)] == []


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n")
