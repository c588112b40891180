"""The log, which says why a graph is not captured."""

from npugraph_ex.core.utils import logger

__all__ = ["logger"]
