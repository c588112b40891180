import pytest
import torch


@pytest.fixture
def little_memory():
    """Some huge sizes are valid. They run out of memory at once, and not after minutes."""
    torch.npu.empty_cache()
    room = torch.npu.memory_reserved() + 2**27
    torch.npu.set_per_process_memory_fraction(room / torch.npu.mem_get_info()[1])
    yield
    torch.npu.set_per_process_memory_fraction(1.0)
