import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor
from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size


def unknown(like: torch.Tensor, is_size: bool) -> torch.SymInt:
    """A number that only the real operator knows. Unless it is a size, it may be negative."""
    shape_env = like.fake_mode.shape_env if isinstance(like, FakeTensor) else None
    if shape_env is None or (is_size and not shape_env.allow_dynamic_output_shape_ops):
        raise DynamicOutputShapeException(torch.ops.aten._local_scalar_dense.default)
    made: torch.SymInt = shape_env.create_unbacked_symint()
    if is_size:
        _constrain_range_for_size(made)
    return made
