"""Importing this sets Inductor up for npu. Inductor's first use imports it."""

import torch._inductor.compile_fx  # noqa: F401

from torch_npu._inductor._npu_meta_registration import npu_patch_meta
from torch_npu.utils._inductor import _inductor_register_device_op_overrides

npu_patch_meta()
_inductor_register_device_op_overrides()
