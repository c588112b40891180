"""Times a launch-bound decode step: eager, replayed from an NPUGraph, and as a native CUDA graph.

npu and native PyTorch each run in a new process, and take turns.
"""

import functools
import statistics
from collections.abc import Callable

import peer
import torch
import torch.nn.functional as F

LAYERS, BATCH, HEADS, HEAD_SIZE, CONTEXT, VOCABULARY = 8, 4, 4, 64, 128, 1024
WIDTH = HEADS * HEAD_SIZE
TURNS = 21


def make_step(device: str, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """The logits of a small Llama's next token. Each call also writes its key and value caches."""
    torch.manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape).mul(shape[-1] ** -0.5).to(device, dtype)

    embedding, gain = random(VOCABULARY, WIDTH), torch.ones(WIDTH).to(device, dtype)
    shapes = (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)
    layers = [[random(*shape) for shape in shapes] for _ in range(LAYERS)]
    caches = random(LAYERS, 2, BATCH, HEADS, CONTEXT, HEAD_SIZE)
    tokens, position = torch.arange(BATCH).to(device), torch.tensor([CONTEXT - 1]).to(device)

    def norm(x: torch.Tensor) -> torch.Tensor:
        return x.mul(x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()).mul(gain)

    def step() -> torch.Tensor:
        x = F.embedding(tokens, embedding)
        for (qkv, out, up, down), (keys, values) in zip(layers, caches, strict=True):
            query, key, value = F.linear(norm(x), qkv).view(BATCH, 3, HEADS, 1, -1).unbind(1)
            keys.index_copy_(2, position, key)
            values.index_copy_(2, position, value)
            x = x + F.linear(F.scaled_dot_product_attention(query, keys, values).flatten(1), out)
            gate, hidden = F.linear(norm(x), up).chunk(2, -1)
            x = x + F.linear(F.silu(gate) * hidden, down)
        return F.linear(norm(x), embedding)

    return step


@functools.cache
def runners(device: str, on_gpu: bool) -> dict[str, Callable[[], object]]:
    if device == "npu":
        peer.engine_device()
    step = make_step(device, torch.bfloat16 if on_gpu else torch.float32)
    expected = step()
    if device == "cpu":
        return {"eager": step}

    module = torch.get_device_module(device)
    graph = module.NPUGraph() if device == "npu" else module.CUDAGraph()
    with module.graph(graph):
        logits = step()
    graph.replay()
    torch.testing.assert_close(logits, expected)
    return {"eager": step, "replay": graph.replay}


def microseconds(device: str, form: str, on_gpu: bool) -> float:
    run, synchronize = runners(device, on_gpu)[form], torch.get_device_module(device).synchronize
    return peer.microseconds(run, 30 if on_gpu else 3, synchronize)


def main() -> None:
    native = peer.engine_device()
    on_gpu = native == "cuda"
    with peer.Process() as ours, peer.Process() as theirs:
        cases = [(ours, "npu", "eager"), (ours, "npu", "replay"), (theirs, native, "eager")]
        if on_gpu:
            cases.append((theirs, native, "replay"))
        turns = [
            [side.call(microseconds, device, form, on_gpu) for side, device, form in cases]
            for _ in range(TURNS)
        ]
    times = list(map(statistics.median, zip(*turns, strict=True)))
    for (_, device, form), value in zip(cases, times, strict=True):
        print(f"{f'decode step, {device} {form}, us':32}{value:10.1f}")
    print(f"{'npu eager / npu replay':32}{times[0] / times[1]:10.2f}")
    print(f"{f'npu replay / {native} {cases[-1][2]}':32}{times[1] / times[-1]:10.3f}")


if __name__ == "__main__":
    main()
