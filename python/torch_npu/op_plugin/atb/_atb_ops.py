"""On Ascend, this loads the ATB library."""


def _register_atb_extensions() -> None:
    """Makes sure that `torch.ops.atb` is complete. Importing `torch_npu` has already done so."""
