"""Calling a user's model on tokens, and leaving it as it was."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sizegen._digest import digest
from sizegen.domains import Tokens
from sizegen.experiments._runner import machine
from sizegen.nn import Transformer

Inputs = Callable[[Tokens], Any]


def call(model: Callable[..., Tensor], inputs: Inputs | None, tokens: Tokens) -> Tensor:
    """The model's output, in evaluation mode and without gradients."""
    with _evaluating(model):
        if inputs is not None:
            given = inputs(tokens)
            if isinstance(given, Mapping):
                output = model(**given)
            else:
                output = model(*given) if type(given) is tuple else model(given)
        elif isinstance(model, Transformer) and type(model).forward is Transformer.forward:
            output = model(**_transformer_inputs(model, tokens))
        else:
            output = _call_on_tokens(model, tokens)
    if not isinstance(output, Tensor) or output.is_complex():
        several = isinstance(output, tuple | list | Mapping)
        advice = "; wrap it in a module whose forward picks the one to audit" if several else ""
        raise TypeError(f"the model must return one real tensor, not {type(output).__name__}{advice}")
    return output.detach()


def _transformer_inputs(model: Transformer, tokens: Tokens) -> dict[str, Any]:
    """`x` is the features or else the points, whichever is as wide as the model's input."""
    width, dtype = model.embedding.in_features, next(model.parameters()).dtype
    fitting = [x for x in (tokens.features, tokens.points) if x is not None and x.shape[1] == width]
    names = sorted({name for module in model.modules() for name in getattr(module, "inputs", ())})
    found = {name: getattr(tokens, name) if name in ("points", "graph") else None for name in names}
    missing = [name for name in names if found[name] is None]
    if fitting and not missing:
        return {"x": fitting[0].to(dtype), **found}
    entries = {"x": "t.features" if fitting else "..."} | {
        n: "..." if n in missing else f"t.{n}" for n in names
    }
    fault = f"needs {missing[0]}=" if fitting else f"takes {width} features"
    raise ValueError(
        f"the model {fault}, but {_contents(tokens)}; pass inputs=lambda t: {_dict_text(entries)}"
    )


def _call_on_tokens(model: Callable[..., Tensor], tokens: Tokens) -> Tensor:
    try:
        return model(tokens)
    except MemoryError:
        raise
    except Exception as error:
        advice = (
            f"audit gave the model a domains.Tokens; {_contents(tokens)}. If it takes tensors, "
            f"pass inputs=lambda t: {_guessed_inputs(model, tokens)}"
        )
        if isinstance(error, TypeError | AttributeError):
            raise TypeError(f"{str(error).rstrip('.')}. {advice}") from error
        if "Tokens" in str(error):
            error.add_note(advice)
        raise


def _contents(tokens: Tokens) -> str:
    tensors = {"features": tokens.features, "points": tokens.points}
    parts = [f"{name} (n, {x.shape[-1]})" for name, x in tensors.items() if x is not None]
    return "the tokens have " + " and ".join(parts + ["a graph"] * (tokens.graph is not None))


def _guessed_inputs(model: Callable[..., Tensor], tokens: Tokens) -> str:
    """From the names of the arguments that the model requires."""
    try:
        parameters = inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters
    except (TypeError, ValueError):
        parameters = inspect.Signature().parameters
    names = [n for n, p in parameters.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    guesses = dict.fromkeys(("x", "features"), "t.features")
    if tokens.points is not None:
        guesses |= dict.fromkeys(("points", "pos", "positions", "xyz", "coords"), "t.points")
    if tokens.graph is not None:
        guesses |= {"graph": "t.graph", "edge_index": "t.graph.edge_index"}
    if len(names) > 1:
        return _dict_text({name: guesses.get(name, "...") for name in names})
    modules = model.modules() if isinstance(model, nn.Module) else ()
    first = next((module for module in modules if isinstance(module, nn.Linear | nn.Conv1d)), None)
    if names and names[0] in guesses.keys() - {"x"}:
        tensor = guesses[names[0]]
    else:
        takes_features = first is not None and _input_width(first) == tokens.features.shape[1]
        tensor = "t.features" if takes_features or tokens.points is None else "t.points"
    return f"{tensor}.T[None]" if isinstance(first, nn.Conv1d) else tensor


def _input_width(layer: nn.Linear | nn.Conv1d) -> int:
    return layer.in_features if isinstance(layer, nn.Linear) else layer.in_channels


def _dict_text(entries: dict[str, str]) -> str:
    return "{" + ", ".join(f'"{name}": {value}' for name, value in entries.items()) + "}"


def identity(model: Callable[..., Tensor]) -> dict[str, str]:
    """Its name, and a digest of a module's weights."""
    found = {"name": getattr(model, "__name__", type(model).__name__)}
    if isinstance(model, nn.Module):
        state = [t for t in model.state_dict().values() if isinstance(t, Tensor) and not t.is_sparse]
        found["digest"] = digest(*(t.cpu().contiguous().reshape(-1).view(torch.uint8).numpy() for t in state))
    return found


def device_of(model: Any, asked: torch.device | str | None) -> torch.device:
    tensors = (
        itertools.chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else iter(())
    )
    own = next((tensor.device for tensor in tensors), None)
    device = machine.parse_device(asked or own or "cpu")
    if own is not None and (
        own.type != device.type or (own.type == "cuda" and device.index not in (None, own.index))
    ):
        raise ValueError(f"the model is on {own}, but device is {device}; move it with .to()")
    machine.require_device(device)
    return own or device


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Each submodule gets its own mode back: some may have been frozen in evaluation mode."""
    modes = {module: module.training for module in model.modules()} if isinstance(model, nn.Module) else {}
    try:
        if modes:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
