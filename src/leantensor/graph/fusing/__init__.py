"""Replace groups of nodes by operators that run on the segment kernel."""

from leantensor.graph.fusing.rewriting import fuse

__all__ = ["fuse"]
