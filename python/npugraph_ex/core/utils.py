"""The log, which says why a graph is not captured."""

import logging

logger = logging.getLogger("torch_npu.npugraphs")
