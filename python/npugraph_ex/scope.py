"""Settings for a part of a compiled graph."""

from torch_npu.npu.npugraph_ex.scope import limit_core_num

__all__ = ["limit_core_num"]
