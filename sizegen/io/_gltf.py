"""glTF and GLB through trimesh, with each mesh placed as the scene places it."""

import io
import json
import re
from urllib.parse import unquote

import numpy as np

from sizegen._messages import counted, quoted
from sizegen.io._contents import Mesh, PointCloud
from sizegen.io._errors import parsing
from sizegen.io._source import Source, require_within_limit
from sizegen.io._surface import mesh_or_points

_TRIANGLE_FAN = 6


def read_gltf(source: Source) -> Mesh | PointCloud:
    from trimesh import load_scene, transform_points

    data, is_binary = source.data(), source.start.startswith(b"glTF")
    with parsing("glTF"):
        tree = json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")] if is_binary else data)
        parts = [part for mesh in tree.get("meshes", []) for part in mesh["primitives"]]
        used = [tree["accessors"][part["attributes"]["POSITION"]] for part in parts]
        # trimesh would pass over these without a word.
        unread = [name for name in tree.get("extensionsRequired", []) if not re.search("material|tex", name)]
        unread += ["sparse positions" for array in used if "sparse" in array or "bufferView" not in array]
        unread += ["triangle fans" for part in parts if part.get("mode") == _TRIANGLE_FAN]
        links = {b["uri"] for b in tree.get("buffers", []) if not b.get("uri", "data:").startswith("data:")}
        items = sum(abs(int(array["count"])) for array in tree.get("accessors", []))
    if unread:
        raise ValueError(f"the file uses {quoted(unread[0])}, which is not read; export plain triangles")
    folder = source.path.parent.resolve()
    paths = {link: (folder / unquote(link)).resolve() for link in links}
    for link, path in paths.items():
        if not path.is_relative_to(folder) or not path.is_file():
            raise ValueError(f"the buffer {quoted(link)} is not a file in the glTF file's own folder")
    require_within_limit(max(12 * items, sum(path.stat().st_size for path in paths.values())))
    with parsing("glTF"):
        buffers = {link: path.read_bytes() for link, path in paths.items()}
        stream, file_type = (data, "glb") if is_binary else (json.dumps(tree).encode(), "gltf")
        scene = load_scene(io.BytesIO(stream), file_type, buffers, skip_materials=True, process=False)
        placed = [(scene.geometry[name], at) for at, name in map(scene.graph.get, scene.graph.nodes_geometry)]
    shapes = [(shape, at) for shape, at in placed if hasattr(shape, "faces")] or placed
    if len(shapes) < len(placed):
        source.notes.append(f"Ignored {counted(len(placed) - len(shapes), 'part')} of lines or points.")
    faces = [np.asarray(getattr(shape, "faces", [])).reshape(-1, 3) for shape, _ in shapes]
    sizes = [len(shape.vertices) for shape, _ in shapes]
    require_within_limit(24 * (sum(sizes) + sum(map(len, faces))))  # a scene may place one mesh many times
    if any((part >= size).any() for part, size in zip(faces, sizes, strict=True)):
        raise ValueError("a face index is out of range for its own part's vertices")
    vertices = np.vstack([np.empty((0, 3)), *(transform_points(s.vertices, at) for s, at in shapes)])
    return mesh_or_points(source, vertices, list(map(np.add, faces, np.cumsum([0, *sizes]))))
