from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Backend

class ProcessGroupHCCL(Backend):
    class Options(Backend.Options):
        def __init__(self) -> None: ...
        op_timeout: timedelta
        _given_op_timeout: timedelta
        is_high_priority_stream: bool
        group_id: str
        hccl_config: dict[str, int | str]

    def __init__(
        self, store: dist.Store, rank: int, size: int, options: Options | None = None
    ) -> None: ...
    def get_hccl_comm_name(self, rank: int, init_comm: bool = True) -> str: ...
    def get_hccl_comm(self, rank: int, /) -> int: ...
    @property
    def _has_failed(self) -> bool: ...
    def _reconnect(self) -> None: ...

def _close_all(finish: bool) -> None: ...
