"""The options that torch_npu adds to `torch._inductor.config`, with their defaults."""

import os
import sys
from typing import Any

from torch.utils._config_module import install_config_module

npu_backend: str = os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")
enable_shape_handling: bool = False
shape_handling_configs: list[dict[str, Any]] = []
shape_handling_dict: dict[str, Any] | None = None

install_config_module(sys.modules[__name__])
