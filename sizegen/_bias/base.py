"""The base class of every bias, and sums of biases."""

from torch import Tensor


class Bias:
    """A summand of the attention logits. To add an encoding, subclass this and define `block`."""

    def block(self, rows: slice, cols: slice) -> Tensor:
        """The bias between queries `rows` and keys `cols`, broadcastable to `(..., H, rows, cols)`.

        Write it in plain torch, and deterministic: the backward pass calls it again. Indices are global, and
        a block never crosses the segments of a ragged batch. Gradients reach every tensor it reads.
        """
        raise NotImplementedError(f"{type(self).__name__} must define block(rows, cols)")

    def __add__(self, other: "Bias") -> "Bias":
        """The sum of two encodings, which the kernels compute in one pass."""
        if not isinstance(other, Bias):
            return NotImplemented
        return _Sum(summands(self) + summands(other))

    def __radd__(self, other: int) -> "Bias":
        # The built-in sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented


class _Sum(Bias):
    def __init__(self, parts: list[Bias]) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[object, ...]:
        return sum, (self._parts,)  # so that no pickle names this class

    def block(self, rows: slice, cols: slice) -> Tensor:
        first, *others = (part.block(rows, cols) for part in self._parts)
        return sum(others, first)


def summands(bias: Bias) -> list[Bias]:
    return bias._parts if isinstance(bias, _Sum) else [bias]


def span_of(name: str, span: slice, tokens: int | None = None) -> tuple[int, int]:
    """The start and stop of a slice given to `block`, by an encoding that may not know the number of tokens."""
    start, stop = span.start or 0, tokens if span.stop is None else span.stop
    if stop is None or not 0 <= start <= stop or span.step not in (None, 1):
        raise ValueError(f"{name} must be a slice(start, stop) with 0 <= start <= stop, not {span}")
    return (start, stop) if tokens is None else (min(start, tokens), min(stop, tokens))
