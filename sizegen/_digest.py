"""The fingerprint by which a result folder knows its inputs again. It is part of the stored format."""

import hashlib

import numpy as np


def digest(*arrays: np.ndarray) -> str:
    """A short fingerprint of the arrays' shapes and values."""
    sha = hashlib.sha256()
    for array in arrays:
        sha.update(repr(array.shape).encode())
        sha.update(np.ascontiguousarray(array).tobytes())
    return sha.hexdigest()[:16]
