"""Replace groups of nodes by operators that run on the segment kernel."""

from leantensor.graph.fusions.rewrite import fuse

__all__ = ["fuse"]
