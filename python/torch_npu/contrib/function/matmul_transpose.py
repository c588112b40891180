"""The product of attention's queries and keys."""

from torch import Tensor


def matmul_transpose(tensor1: Tensor, tensor2: Tensor) -> Tensor:
    return tensor1 @ tensor2.mT
