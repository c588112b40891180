"""Utilities, under the names that Ascend code imports them by."""

from torch_npu.utils._versions import get_cann_version

__all__ = ["get_cann_version"]
