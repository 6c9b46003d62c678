"""Ray casts and nearest points on triangle meshes, which fuse with the code around them."""

# To read it, start at `mesh.py`. `building` makes a tree and writes it as `records`, which
# `queries` searches.
from tracejit.spatial.mesh import ClosestPoint, Intersection, Mesh

__all__ = ["ClosestPoint", "Intersection", "Mesh"]
