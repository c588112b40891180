"""Tensors whose bytes are not their values work or raise. They never crash, nor drop a write."""

import contextlib
import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import torch_npu
from torch_npu import HiFloat8Tensor
from torch_npu.utils import get_part_combined_tensor, npu_combine_tensors, save_async

VALUES = torch.tensor([[1.0, 2, 3], [4, -5, 6]])  # HiFloat8 holds these and their doubles.


class Wrapper(torch.Tensor):
    """A subclass as other libraries write them."""

    def __new__(cls, inner):
        geometry = inner.shape, inner.stride(), inner.storage_offset()
        self = cls._make_wrapper_subclass(cls, *geometry, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        result = op(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda x: cls(x) if x.is_npu else x, result)


KINDS = {
    "hifloat8": lambda: (HiFloat8Tensor.to_hifloat8(VALUES), VALUES),
    "wrapper": lambda: (Wrapper(VALUES.npu()), VALUES),
    "negated": lambda: (torch._neg_view(-VALUES.npu()), VALUES),
    "conjugated": lambda: (torch.complex(VALUES, -VALUES).npu().conj(), VALUES * (1 + 1j)),
    "zero": lambda: (torch._efficientzerotensor((2, 3), device="npu"), VALUES * 0),
}
kinds = pytest.mark.parametrize("kind", KINDS)


def reloaded(tensor, save=torch.save, on=None, **options):
    save(tensor, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), on, weights_only=False)


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.t().reshape(3, 2).contiguous().t().to(torch.complex64)


@kinds
@pytest.mark.parametrize(
    "export",
    [
        reloaded,
        lambda x: reloaded(x, save_async),
        lambda x: reloaded(x, _use_new_zipfile_serialization=False),
        lambda x: reloaded(x, on="cpu", _use_new_zipfile_serialization=False),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.to("npu:1"),
        lambda x: x.cpu().npu(non_blocking=True),
        lambda x: torch.tensor([[element.item() for element in row] for row in x]),
    ],
)
def test_copies_have_the_values(kind, export):
    tensor, values = KINDS[kind]()
    assert export(tensor).cpu().equal(values)


def over_the_bytes(tensor):
    empty = torch.empty(0, dtype=tensor.dtype, device="npu")
    return (
        empty.set_(tensor) if tensor.data_ptr() else empty.set_(tensor.untyped_storage(), 0, (2, 3))
    )


@kinds
@pytest.mark.parametrize(
    "share",
    [
        torch.from_dlpack,
        lambda x: torch.from_dlpack(torch.to_dlpack(x)),
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
        lambda x: torch.from_dlpack(torch_npu.utils.dlpack.to_dlpack(x)),
        lambda x: npu_combine_tensors([x]),
        lambda x: get_part_combined_tensor(x, 0, 6),
        lambda x: torch_npu.npu_change_data_ptr(x, torch.ones(6, device="npu"), 0),
        lambda x: over_the_bytes(x) + 1,
        lambda x: torch_npu.npu_swiglu(over_the_bytes(x), 0),
    ],
)
def test_sharing_the_bytes_is_refused(kind, share):
    tensor, values = KINDS[kind]()
    with pytest.raises((BufferError, RuntimeError)):
        share(tensor)
    assert tensor.cpu().equal(values)


@kinds
@pytest.mark.parametrize(
    "export",
    [
        copy.deepcopy,
        in_inference_mode,
        lambda x: torch.from_numpy(x.numpy(force=True)),
        lambda x: torch.tensor(x.tolist()),
        torch.npu.FloatTensor,
        lambda x: x.to_sparse().to_dense(),
        lambda x: x.view(torch.int32).view(x.dtype),
        lambda x: torch_npu.npu_format_cast(x, torch_npu.Format.FRACTAL_NZ),
    ],
)
def test_other_exports_have_the_values_or_raise(kind, export):
    tensor, values = KINDS[kind]()
    try:
        exported = export(tensor).cpu()
    except (RuntimeError, TypeError):
        return
    assert (exported == values).all()


@pytest.mark.parametrize("kind", ["negated", "conjugated", "zero"])
def test_lazy_views_do_not_go_to_other_processes(kind):
    with pytest.raises(RuntimeError):
        ForkingPickler.dumps(KINDS[kind]()[0])


@pytest.mark.parametrize("kind", ["hifloat8", "negated", "conjugated"])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, y: x.add_(y),
        lambda x, y: torch.mul(y, 2, out=x),
        lambda x, y: x.copy_(y.cpu() * 2),
        lambda x, y: x.t()[1:].mul_(2),
        lambda x, y: x.index_put_((torch.tensor([1], device=y.device),), y[:1]),
        lambda x, y: (
            torch.cumsum(y, 0, out=x)  # Ascend has no complex products.
            if y.is_complex()
            else torch.mm(torch.eye(2).to(y) * 2, y, out=x)
        ),
        lambda x, y: torch.cat([y[1:], y[:1]], out=x),
        lambda x, y: x.data.zero_(),
        lambda x, y: x.t_(),
    ],
)
def test_writes_arrive(kind, write):
    tensor, values = KINDS[kind]()
    write(tensor, values.npu())
    write(expected := values.clone(), values)
    assert tensor.cpu().equal(expected)


@pytest.fixture
def one_rank():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["hifloat8", "negated", "zero"])
def test_collectives_read_the_values(kind, one_rank):
    tensor, values = KINDS[kind]()
    dist.all_gather_into_tensor(plain := torch.ones(2, 3, device="npu"), tensor)
    assert plain.cpu().equal(values)
    # The dispatcher does not look into a list of lists, so a subclass gets no say there.
    with pytest.raises(RuntimeError) if kind == "hifloat8" else contextlib.nullcontext():
        dist.scatter(plain.fill_(7), [tensor])
        assert plain.cpu().equal(values)


@pytest.mark.parametrize("kind", ["hifloat8", "negated", "zero"])
@pytest.mark.parametrize(
    "write",
    [
        dist.reduce_scatter_tensor,
        dist.all_to_all_single,
        lambda out, x: dist.all_gather([out], x),
        lambda out, x: dist.gather(x, [out]),
        lambda out, x: dist.scatter(out, [x]),
        lambda out, x: dist.all_reduce(out if out._is_zerotensor() else out.copy_(x)),
    ],
)
def test_collectives_write_or_raise(kind, write, one_rank):
    tensor, refusal = KINDS[kind]()[0], pytest.raises(RuntimeError, match=r"memory|cannot write")
    with contextlib.nullcontext() if kind == "negated" else refusal:
        write(tensor, torch.full((2, 3), 2.0, device="npu"))
        assert (tensor == 2).all()
