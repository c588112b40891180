"""Times a training step of Qwen3-MoE: with torch_npu's fused operators, and in plain PyTorch.

On a GPU the model is 4 of Qwen3-30B-A3B's 48 layers. Its vocabulary shrinks in proportion, so that
the output layer keeps its share of the step. PyTorch runs natively, in a process of its own. The
loss and the gradients of the first step are compared before any time is shown. `--compile`
puts each block of both models under torch.compile.
"""

import argparse
import dataclasses
import statistics
import sys
import time
from typing import Any, cast

import peer
import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-6
WARM_UP_STEPS, TIMED_STEPS = 3, 10


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int = 4
    hidden: int = 2048
    heads: int = 32
    kv_heads: int = 4
    head_size: int = 128
    experts: int = 128
    top_k: int = 8
    expert_width: int = 768
    vocabulary: int = 12672
    batch: int = 4
    length: int = 4096
    dtype: torch.dtype = torch.bfloat16
    # In bfloat16 some near ties between experts fall differently, which moves the gradients.
    tolerance: float = 0.25
    compiled: bool = False


HOST_CONFIG = Config(
    layers=2,
    hidden=256,
    heads=4,
    kv_heads=2,
    head_size=64,
    experts=16,
    top_k=4,
    expert_width=96,
    vocabulary=1024,
    batch=2,
    length=256,
    dtype=torch.float32,
    tolerance=0.01,
)


class Plain:
    """PyTorch's own fused kernels where it has them, and transformers' form of the experts."""

    def norm(self, x: Tensor, gamma: Tensor) -> Tensor:
        return F.rms_norm(x, gamma.shape, gamma, EPSILON)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (one.transpose(1, 2) for one in (query, key, value))
        out = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    def mix(
        self, x: Tensor, chosen: Tensor, probs: Tensor, ends: Tensor, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        order = chosen.flatten().argsort(stable=True)
        inverse = torch.empty_like(order).scatter_(
            0, order, torch.arange(len(order), device=x.device)
        )
        ends = ends.int()
        gate, up = torch._grouped_mm(x[order // chosen.shape[1]], gate_up, ends).chunk(2, -1)
        rows = torch._grouped_mm(F.silu(gate) * up, down, ends)
        return (rows[inverse].view(*chosen.shape, -1) * probs.unsqueeze(-1)).sum(1)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)


def grouped(x: Tensor, weight: Tensor, ends: Tensor, group_type: int) -> Tensor:
    results = torch.ops.npu.npu_grouped_matmul(
        [x], [weight], group_list=ends, split_item=2, group_type=group_type
    )
    return cast(Tensor, results[0])


class GroupedLinear(torch.autograd.Function):
    """npu_grouped_matmul has no gradient, so its users write this."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        context.save_for_backward(x, weight, ends)
        return grouped(x, weight, ends, 0)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, ends = context.saved_tensors
        return grouped(grads[0], weight.mT, ends, 0), grouped(x.T, grads[0], ends, 2), None


class Fused(Plain):
    def __init__(self) -> None:
        self.ops = torch.ops.npu
        self.causal = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)

    def norm(self, x: Tensor, gamma: Tensor) -> Tensor:
        return cast(Tensor, self.ops.npu_rms_norm(x, gamma, EPSILON)[0])

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return cast(Tensor, self.ops.npu_rotary_mul(x, cos, sin))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads, size = query.shape[2:]
        results = self.ops.npu_fusion_attention(
            query,
            key,
            value,
            heads,
            "BSND",
            atten_mask=self.causal,
            scale=size**-0.5,
            sparse_mode=3,
        )
        return cast(Tensor, results[0])

    def mix(
        self, x: Tensor, chosen: Tensor, probs: Tensor, ends: Tensor, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        rows, places = self.ops.npu_moe_token_permute(x, chosen.int())
        rows = self.ops.npu_swiglu(GroupedLinear.apply(rows, gate_up, ends))
        rows = GroupedLinear.apply(rows, down, ends)
        return cast(Tensor, self.ops.npu_moe_token_unpermute(rows, places, probs))

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cast(Tensor, self.ops.npu_cross_entropy_loss(logits, labels)[0])


class Weights:
    """The same values on every device, without drawing billions of them on the CPU."""

    def __init__(self, config: Config, device: str) -> None:
        self.pool = torch.randn(1_000_003).to(device, config.dtype)

    def normal(self, *shape: int, deviation: float = 0.02) -> nn.Parameter:
        count = torch.Size(shape).numel()
        self.pool = self.pool.roll(123_457)
        values = self.pool.repeat(count // len(self.pool) + 1)[:count]
        return nn.Parameter(values.view(shape) * deviation)

    def ones(self, size: int) -> nn.Parameter:
        return nn.Parameter(self.pool.new_ones(size))


class Block(nn.Module):
    def __init__(self, config: Config, ops: Plain, weights: Weights) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        hidden, size = config.hidden, config.head_size
        self.attention_norm, self.expert_norm = weights.ones(hidden), weights.ones(hidden)
        self.query_norm, self.key_norm = weights.ones(size), weights.ones(size)
        self.query = weights.normal(config.heads * size, hidden)
        self.key = weights.normal(config.kv_heads * size, hidden)
        self.value = weights.normal(config.kv_heads * size, hidden)
        self.out = weights.normal(hidden, config.heads * size)
        self.router = weights.normal(config.experts, hidden)
        self.gate_up = weights.normal(config.experts, hidden, 2 * config.expert_width)
        self.down = weights.normal(config.experts, config.expert_width, hidden)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.ops.norm(x, self.attention_norm), cos, sin)
        return x + self.experts(self.ops.norm(x, self.expert_norm).flatten(0, 1)).view_as(x)

    def attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = (
            F.linear(x, weight).unflatten(-1, (-1, self.config.head_size))
            for weight in (self.query, self.key, self.value)
        )
        query = self.ops.rotate(self.ops.norm(query, self.query_norm), cos, sin)
        key = self.ops.rotate(self.ops.norm(key, self.key_norm), cos, sin)
        return F.linear(self.ops.attend(query, key, value).flatten(2), self.out)

    def experts(self, x: Tensor) -> Tensor:
        probs, chosen = F.linear(x, self.router).softmax(-1, torch.float32).topk(self.config.top_k)
        probs = (probs / probs.sum(-1, keepdim=True)).to(x.dtype)
        ends = chosen.float().histc(self.config.experts, 0, self.config.experts).long().cumsum(0)
        return self.ops.mix(x, chosen, probs, ends, self.gate_up, self.down)


class Model(nn.Module):
    def __init__(self, config: Config, ops: Plain, device: str) -> None:
        super().__init__()
        self.ops = ops
        weights = Weights(config, device)
        # Large embeddings keep the tokens distinct, and so the experts about evenly loaded.
        self.embedding = weights.normal(config.vocabulary, config.hidden, deviation=1)
        self.blocks = nn.ModuleList(Block(config, ops, weights) for _ in range(config.layers))
        self.norm = weights.ones(config.hidden)
        self.head = weights.normal(config.vocabulary, config.hidden)
        frequencies = 1e6 ** -(torch.arange(0, config.head_size, 2) / config.head_size)
        angles = torch.arange(config.length).outer(frequencies).repeat(1, 2)[None, :, None]
        self.rotation = [table.to(device, config.dtype) for table in (angles.cos(), angles.sin())]

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = F.embedding(tokens, self.embedding)
        for block in self.blocks:
            x = block(x, *self.rotation)
        logits = F.linear(self.ops.norm(x, self.norm), self.head)
        return self.ops.loss(logits.flatten(0, 1), labels.flatten())


def measure(config: Config, ops: Plain, device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    model = Model(config, ops, device)
    if config.compiled:
        for block in model.blocks:
            block.compile(dynamic=False)
    tokens, labels = torch.randint(config.vocabulary, (2, config.batch, config.length)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    runtime = torch.get_device_module(device)

    loss = model(tokens, labels)
    loss.backward()
    samples = {"loss": loss.detach().float().cpu()}
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None
        samples[name] = parameter.grad.flatten()[:: parameter.numel() // 4096 | 1].float().cpu()

    seconds = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        runtime.synchronize()
        start = time.perf_counter()
        optimizer.zero_grad()
        model(tokens, labels).backward()
        optimizer.step()
        runtime.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = runtime.max_memory_allocated() if device != "cpu" else None
    return {"samples": samples, "seconds": statistics.median(seconds[WARM_UP_STEPS:]), "peak": peak}


def check(ours: dict[str, Tensor], native: dict[str, Tensor], tolerance: float) -> None:
    errors = {name: float((ours[name] - one).norm() / one.norm()) for name, one in native.items()}
    loss_error = errors.pop("loss")
    worst = max(errors, key=errors.__getitem__)
    print(f"Relative errors: loss {loss_error:.1e}, worst gradient {errors[worst]:.1e} ({worst})")
    if not (loss_error < 0.02 and all(error < tolerance for error in errors.values())):
        sys.exit("The two models disagree")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true")
    compiled = parser.parse_args().compile
    device = peer.engine_device()
    on_gpu = device == "cuda"
    config = Config() if on_gpu else HOST_CONFIG
    if compiled:  # PyTorch traces its grouped product only in bfloat16.
        config = dataclasses.replace(
            config, compiled=True, dtype=Config.dtype, tolerance=Config.tolerance
        )
    native = peer.natively(measure, config, Plain(), device)
    ours = measure(config, Fused(), "npu")
    check(ours["samples"], native["samples"], config.tolerance)

    print(f"{config.layers} layers, {config.batch} x {config.length} tokens, {config.dtype}, AdamW")
    print(f"{'':24}{'ms a step':>10}{'speed':>8}{'peak GiB':>10}")
    for name, result in (("native PyTorch", native), ("npu, fused operators", ours)):
        speed = native["seconds"] / result["seconds"]
        peak = f"{result['peak'] / 2**30:.1f}" if on_gpu else "-"
        print(f"{name:24}{1000 * result['seconds']:10.1f}{speed:7.2f}x{peak:>10}")


if __name__ == "__main__":
    main()
