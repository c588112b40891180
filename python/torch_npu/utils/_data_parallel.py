"""The copies under `nn.DataParallel`, which PyTorch has for CUDA only. Devices are npu indices."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._patches import Patch

_Streams = Sequence[torch.Stream | None] | None


def _check(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def _check_on_npu(role: str, tensors: Sequence[Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        _check(
            tensor.device.type == "npu",
            f"Expected all {role} tensors to be NPU tensors, but {role} tensor at index {index} "
            f"is on {tensor.device}",
        )


def _agree_outside(dim: int, a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() and all(
        a.size(axis) == b.size(axis) for axis in range(b.dim()) if axis != dim % b.dim()
    )


def _npu(index: int) -> torch.device:
    return torch.device("npu", index)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(_npu(device)) for device in devices]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], _buffer_size: int
) -> list[list[Tensor]]:
    return [[tensor.to(_npu(device)) for tensor in tensors] for device in devices]


def _broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    _check_on_npu("output", out)
    for index, target in enumerate(out):
        _check(
            target.shape == tensor.shape,
            f"Expected all output tensors to have same shape as the source {list(tensor.shape)}, "
            f"but the one at index {index} has {list(target.shape)}",
        )
    return [target.copy_(tensor, non_blocking=True) for target in out]


def _on(streams: _Streams, index: int) -> contextlib.AbstractContextManager[object]:
    return (streams[index] if streams else None) or contextlib.nullcontext()


def _scatter(
    tensor: Tensor,
    devices: Sequence[int],
    chunk_sizes: Sequence[int] | None,
    dim: int,
    streams: _Streams,
) -> list[Tensor]:
    _check(len(devices) > 0, "Expected at least one device to scatter to")
    _check(
        chunk_sizes is None or len(chunk_sizes) == len(devices),
        f"Expected devices and chunk_sizes to be of same length, got {devices} and {chunk_sizes}",
    )
    chunks = (
        tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    )
    copies = []
    for index, chunk in enumerate(chunks):
        with _on(streams, index):
            copies.append(chunk.to(_npu(devices[index]), non_blocking=True))
    return copies


def _scatter_out(
    tensor: Tensor, out: Sequence[Tensor], dim: int, streams: _Streams
) -> list[Tensor]:
    _check(len(out) > 0, "Expected at least one output tensor to scatter to")
    _check_on_npu("output", out)
    for index, target in enumerate(out):
        _check(
            _agree_outside(dim, target, tensor),
            f"Output tensor at index {index} has incorrect shape {list(target.shape)} for a part "
            f"of {list(tensor.shape)} along dim {dim}",
        )
    sizes = [target.size(dim) for target in out]
    _check(
        sum(sizes) == tensor.size(dim),
        f"Total size for output tensors along scatter dim {dim % tensor.dim()} does not match: "
        f"expected {tensor.size(dim)}, got {sum(sizes)}",
    )
    for index, chunk in enumerate(tensor.split(sizes, dim)):
        with _on(streams, index):
            out[index].copy_(chunk, non_blocking=True)
    return list(out)


def _joined(tensors: Sequence[Tensor], dim: int, device: torch.device) -> Tensor:
    _check(len(tensors) > 0, "Expected at least one tensor to gather from")
    _check_on_npu("input", tensors)
    for index, tensor in enumerate(tensors):
        shapes = f"{list(tensor.shape)}, where the first has {list(tensors[0].shape)}"
        _check(
            tensor.dim() == tensors[0].dim(),
            f"Expected all input tensors to have the same number of dimensions, got shape {shapes}",
        )
        _check(
            _agree_outside(dim, tensor, tensors[0]),
            f"Input tensor at index {index} has invalid shape {shapes}",
        )
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    return _joined(tensors, dim, torch.device("cpu") if destination < 0 else _npu(destination))


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    whole = _joined(tensors, dim, out.device)
    _check(
        out.shape == whole.shape,
        f"Expected out to have shape {list(whole.shape)}, got {list(out.shape)}",
    )
    return out.copy_(whole)


def install() -> None:
    forms = _broadcast, _broadcast_coalesced, _scatter, _gather
    forms_with_out = _broadcast_out, _scatter_out, _gather_out
    Patch("DataParallel's copies exist for CUDA only.").set(
        torch._C, **{function.__name__: function for function in (*forms, *forms_with_out)}
    )
