"""Keeps whole graph encodings between calls, for as long as their graph lives and they fit the budget."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sizegen._bias import Term


class _Entry(NamedTuple):
    panel: Term
    size: int
    ready: torch.cuda.Event | None
    graph: weakref.ref[torch.UntypedStorage]  # its callback drops this entry


_budget = 512 * 2**20
_used = 0
_entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # least recently used first
_lock = threading.RLock()  # re-entrant: a graph can be collected while the lock is held


def set_cache_budget(num_bytes: int) -> int:
    """Set the memory that cached graph encodings may take in all (512 MiB at first), and return the old limit.

    An encoding that fits is computed once for all layers and training steps. A larger one is made again, in
    blocks of rows, by every forward and backward pass. 0 turns the cache off and empties it.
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


def fetch(adjacency: Sequence[Tensor], encoding: Hashable, size: int, compute: Callable[[], Term]) -> Term:
    """The result of `compute`, of at most `size` bytes, for this graph and encoding."""
    # An op sees new tensor objects under torch.compile, but the storages are the graph's own.
    storages = [tensor.untyped_storage() for tensor in adjacency]
    key = (*map(id, storages), encoding)
    stream = torch.cuda.current_stream(adjacency[0].device) if adjacency[0].is_cuda else None
    with _lock:
        entry = _entries.get(key)
        if entry is None:
            _make_room(size)
        else:
            _entries.move_to_end(key)
    if entry is None:
        panel = compute()
        ready = None if stream is None else stream.record_event()
        graph = weakref.ref(storages[0], lambda _: _drop(key))
        entry = _Entry(panel, sum(tensor.nbytes for tensor in panel.tensors()), ready, graph)
        _store(key, entry)
    elif stream is not None and entry.ready is not None:
        stream.wait_event(entry.ready)
        for tensor in entry.panel.tensors():
            tensor.record_stream(stream)
    return entry.panel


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
