"""What fake tensors need beyond our operators' plans, which are their fake kernels too."""

from torch_npu._fake import aten, results

__all__ = ["aten", "results"]
