"""Names that clients import."""

from npugraph_ex.core import _concrete_graph, utils

__all__ = ["_concrete_graph", "utils"]
