"""Keeps what is costly to derive from a graph or from points between calls, within one budget of memory."""

import atexit
import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor


class _HoldsTensors(Protocol):
    def tensors(self) -> list[Tensor]: ...


_Value = TypeVar("_Value", bound=_HoldsTensors)


class _Entry(NamedTuple):
    value: Any
    size: int
    ready: torch.cuda.Event | None
    owners: list[weakref.ref[Any]]  # whose callbacks drop this entry
    copies: Sequence[Tensor] = ()  # of the tensors that it was derived from
    source: weakref.ref[torch.UntypedStorage] | None = None  # of the first of those


_MOST_RECALLED = 16
_recalled: list[Hashable] = []  # the keys of the entries that are found by their copies, oldest first
_serials = itertools.count()
_budget = 512 * 2**20
_used = 0
_entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # least recently used first
_lock = threading.RLock()  # re-entrant: a graph can be collected while the lock is held
atexit.register(_entries.clear)  # or owners would call back into a module that is gone


def set_cache_budget(num_bytes: int) -> int:
    """Set the memory that the cache may take (512 MiB at first), and return the old limit.

    It holds graph encodings, and the orders and neighbour lists of points. One that fits is computed once for all
    layers and steps. A larger one is made again by every forward and backward pass.
    0 turns the cache off and empties it.
    """
    global _budget
    if not num_bytes >= 0:
        raise ValueError(f"num_bytes must be at least 0, not {num_bytes}")
    with _lock:
        previous, _budget = _budget, int(num_bytes)
        _make_room(0)
    return previous


def fits(size: int) -> bool:
    return size <= _budget


def fetch(
    adjacency: Sequence[Tensor], encoding: Hashable, size: int, compute: Callable[[], _Value]
) -> _Value:
    """The result of `compute`, of about `size` bytes, for this graph and encoding. It is kept while the graph lives."""
    # An op sees new tensor objects under torch.compile, but the storages are the graph's own.
    storages = [tensor.untyped_storage() for tensor in adjacency]
    key = (*map(id, storages), encoding)
    with _lock:
        entry = _entries.get(key)
        if entry is None:
            _make_room(size)
    if entry is not None:
        return _used_again(key, entry, adjacency[0].device)
    value = compute()
    _store(key, _entry_of(value, adjacency[0].device, storages[:1], key))
    return value


def recall(
    question: Hashable,
    sources: Sequence[Tensor],
    device: torch.device,
    compute: Callable[[], _Value],
    owners: Sequence[object] = (),
) -> _Value:
    """The result of `compute`, which depends on `question`, on these very `owners`, and on what `sources` hold.

    Those are compared with copies, since neither their addresses nor their versions show every change.
    """
    question = (question, device, *map(id, owners), *[(tensor.shape, tensor.dtype) for tensor in sources])
    with _lock:
        _recalled[:] = [key for key in _recalled if key in _entries]
        known = [(key, entry) for key in _recalled if (entry := _entries.get(key)) is not None]
    for key, entry in reversed(known):
        if key[0] == question:
            value = _used_again(key, entry, device)
            if all(map(torch.equal, sources, entry.copies)):
                return value
    # New points have come, so those that have died will hardly return.
    for rank, (key, entry) in enumerate(reversed(known)):
        if rank >= _MOST_RECALLED or (entry.source is not None and entry.source() is None and rank >= 4):
            _drop(key)
    value = compute()
    if fits(sum(tensor.nbytes for tensor in (*sources, *value.tensors()))):
        source = weakref.ref(sources[0].untyped_storage()) if sources else None
        new = (question, next(_serials))
        copies = [tensor.clone() for tensor in sources]
        entry = _entry_of(value, device, owners, new)
        _store(
            new, entry._replace(size=entry.size + sum(x.nbytes for x in copies), source=source, copies=copies)
        )
        with _lock:
            _recalled.append(new)
    return value


def _entry_of(value: _HoldsTensors, device: torch.device, owners: Sequence[object], key: Hashable) -> _Entry:
    ready = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
    watched = [weakref.ref(owner, lambda _: _drop(key)) for owner in owners]
    return _Entry(value, sum(tensor.nbytes for tensor in value.tensors()), ready, watched)


def _used_again(key: Hashable, entry: _Entry, device: torch.device) -> Any:
    with _lock:
        if key in _entries:
            _entries.move_to_end(key)
    if entry.ready is not None:
        stream = torch.cuda.current_stream(device)
        stream.wait_event(entry.ready)
        for tensor in (*entry.value.tensors(), *entry.copies):
            tensor.record_stream(stream)
    return entry.value


def _store(key: Hashable, entry: _Entry) -> None:
    global _used
    with _lock:
        _drop(key)  # another thread may have computed it too
        _entries[key] = entry
        _used += entry.size
        _make_room(0)


def _drop(key: Hashable) -> None:
    global _used
    with _lock:
        if (entry := _entries.pop(key, None)) is not None:
            _used -= entry.size


def _make_room(size: int) -> None:
    global _used
    while _used + size > _budget and _entries:
        freed = _entries.popitem(last=False)[1].size
        _used -= freed
