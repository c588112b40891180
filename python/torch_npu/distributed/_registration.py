"""Makes `hccl` the backend of the npu device."""

import atexit
import copy
import importlib
import sys
from typing import Any

import torch.distributed as dist

from torch_npu._import_hooks import after_import
from torch_npu.distributed._native import ProcessGroupHCCL, _close_all


def register() -> None:
    for name in ("hccl", "lccl"):  # The first becomes the device's default.
        dist.Backend.register_backend(name, _create, extended_api=True, devices=["npu"])
    after_import(
        "torch.distributed.tensor", lambda: importlib.import_module("torch_npu.distributed.tensor")
    )
    # After an uncaught exception, waiting for the peers could take the whole timeout.
    atexit.register(lambda: _close_all(finish=not hasattr(sys, "last_value")))


def _create(group: Any, given: object) -> ProcessGroupHCCL:
    if given is not None and not isinstance(given, ProcessGroupHCCL.Options):
        raise TypeError(f"pg_options must be a ProcessGroupHCCL.Options, got {type(given)}")
    # The caller may use one object for several groups.
    options = ProcessGroupHCCL.Options() if given is None else copy.copy(given)
    options._timeout = group.timeout
    options.global_ranks_in_group = group.global_ranks_in_group
    options.group_id = options.group_name = group.group_id
    return ProcessGroupHCCL(group.store, group.group_rank, group.group_size, options)
