"""The peak memory of a call, as Linux counts it."""

import ctypes
import re
from pathlib import Path


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def megabytes_added(function):
    """The peak of resident memory during the call, over that before it."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _megabytes("VmRSS")
    function()
    return _megabytes("VmHWM") - before
