"""TorchAir, Ascend's graph compiler, on anynpu's backends for `torch.compile`."""

from npugraph_ex import get_compiler, logger, register_replacement
from torchair import ge, inference, scope
from torchair.configs.compiler_config import CompilerConfig
from torchair.ge_concrete_graph.fx2ge_converter import register_fx_node_ge_converter
from torchair.npu_fx_compiler import get_npu_backend

__all__ = [
    "CompilerConfig",
    "ge",
    "get_compiler",
    "get_npu_backend",
    "inference",
    "logger",
    "patch_for_hcom",
    "register_fx_node_ge_converter",
    "register_replacement",
    "scope",
]


def patch_for_hcom() -> None:
    """Nothing to do, as on Ascend since PyTorch 2.3: collectives are traced as they are."""
