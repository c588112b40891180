"""Trains the model of train_moe.py twice, in bfloat16 and in MXFP8, and compares the losses.

MXFP8 needs an Ascend 950, which this script asks anynpu to be.
"""

import argparse
import os
from typing import Any

os.environ.setdefault("ANYNPU_CHIP", "950")

import torch
import train_moe
from torch import Tensor, nn

import torch_npu

Quantized = tuple[Tensor, Tensor]


def quantize(matrix: Tensor) -> tuple[Quantized, Quantized]:
    """With blocks along its rows, and along its columns: a product needs them along K."""
    codes, scales, column_codes, column_scales = torch.ops.npu.npu_dynamic_mx_quant_with_dual_axis(
        matrix, dst_type=torch.float8_e4m3fn, scale_alg=1
    )
    return (codes, scales), (column_codes, column_scales)


def transposed(matrix: Quantized) -> Quantized:
    codes, scales = matrix
    return codes.t(), scales.transpose(0, 1)


def multiply(left: Quantized, right: Quantized) -> Tensor:
    product: Tensor = torch.ops.npu.npu_quant_matmul(
        left[0],
        right[0],
        right[1],
        pertoken_scale=left[1],
        scale_dtype=torch_npu.float8_e8m0fnu,
        pertoken_scale_dtype=torch_npu.float8_e8m0fnu,
        group_sizes=[1, 1, 32],
        output_dtype=torch.bfloat16,
    )
    return product


class MxProduct(torch.autograd.Function):
    """x @ weight.T. Both gradients are MXFP8 products too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x_rows, ctx.x_columns = quantize(x)
        weight_rows, ctx.weight_columns = quantize(weight)
        return multiply(x_rows, transposed(weight_rows))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = quantize(grads[0])
        return multiply(rows, ctx.weight_columns), multiply(transposed(columns), ctx.x_columns)


class MxLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:  # An expert may get no tokens, and Ascend takes no empty product.
            return nn.functional.linear(x, self.weight, self.bias)
        rows: Tensor = MxProduct.apply(x.flatten(0, -2).bfloat16(), self.weight.bfloat16())
        return rows.view(*x.shape[:-1], -1) + self.bias.bfloat16()


def use_mxfp8(module: nn.Module) -> None:
    """For each linear layer but the routers, whose choices are sensitive."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear) and name != "router":
            setattr(module, name, MxLinear(child))
        use_mxfp8(child)


def final_loss(text: Tensor, steps: int, mxfp8: bool) -> float:
    """Both runs start from the same float32 weights, and see the same batches."""
    torch.manual_seed(0)
    model = train_moe.LanguageModel().to("npu")
    if mxfp8:
        use_mxfp8(model)
    model.forward = torch.autocast("npu", torch.bfloat16)(model.forward)  # type: ignore[method-assign]
    last = train_moe.train(model, text, steps)[-20:]
    return sum(last) / len(last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")
    text = torch.frombuffer(bytearray(train_moe.read_text(None)), dtype=torch.uint8)
    print(torch_npu.npu.get_device_name())
    plain, narrow = (final_loss(text, steps, mxfp8) for mxfp8 in (False, True))
    print(f"loss: {plain:.3f} in bfloat16, {narrow:.3f} in MXFP8 ({narrow / plain - 1:+.1%})")


if __name__ == "__main__":
    main()
