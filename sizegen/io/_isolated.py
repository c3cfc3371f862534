"""meshio and laspy, run as a script in a process of their own, with capped memory and time.

They allocate whatever a header asks for, unpack without bound and print their warnings, and lazrs can abort.
"""

import io
import os
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np


def parse_isolated(format_name: str, data: bytes, limit: int) -> dict[str, np.ndarray]:
    """The `points`, and each block of cells under its number and type. Data may unpack to `limit` bytes."""
    with tempfile.NamedTemporaryFile() as copy:
        copy.write(data)
        copy.flush()
        command = [sys.executable, "-PWignore", __file__, format_name, copy.name, str(limit + 20 * len(data))]
        one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1", "NO_COLOR": "1", "COLUMNS": "999"}
        child = subprocess.run(command, capture_output=True, env=one_thread)
    # meshio only warns of a cut, and of cells that it skips.
    faults = [line for line in child.stderr.decode(errors="replace").splitlines() if "tag data" not in line]
    if any("MemoryError" in line or "memory allocation" in line for line in faults):
        raise ValueError(f"the file declares more than it can hold, or unpacks to over {limit >> 20:,} MiB")
    if child.returncode or faults:
        raise ValueError(f"not valid {format_name}, or truncated ({(faults or ['no result'])[-1][:200]})")
    return dict(np.load(io.BytesIO(child.stdout)))


def _parse(format_name: str, path: str) -> dict[str, Any]:
    if format_name == "LAS":
        import laspy

        with laspy.open(path, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs) as scan:
            return {
                "points": np.vstack([np.c_[part.x, part.y, part.z] for part in scan.chunk_iterator(2**18)])
            }
    import meshio

    mesh = getattr(meshio, format_name.lower()).read(path)
    # Polyhedra come as lists, which would need a pickle, and only their type is needed to refuse them.
    blocks = {f"{i} {b.type}": b.data for i, b in enumerate(mesh.cells) if b.dim > 1}
    cells = {name: data if isinstance(data, np.ndarray) else np.empty(0) for name, data in blocks.items()}
    return {"points": np.asarray(mesh.points, float), **cells}


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CPU, (60 + os.path.getsize(sys.argv[2]) // 10**6,) * 2)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[3]),) * 2)
    np.savez(sys.stdout.buffer, **_parse(sys.argv[1], sys.argv[2]))
