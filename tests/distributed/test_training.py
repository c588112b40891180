"""Each kind of parallelism against one process on the CPU."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from examples import expert_parallel
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.pipelining import Schedule1F1B, SplitPoint
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from distributed.ranks import SEVERAL, case, launch, same
from support import ENGINE
from torch_npu.distributed.fsdp import fully_shard
from torch_npu.distributed.pipelining import pipeline
from torch_npu.distributed.tensor.experimental import context_parallel
from torch_npu.utils.syncbatchnorm import SyncBatchNorm

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.mark.parametrize("size", SEVERAL if ENGINE == "host" else [1, *SEVERAL])
def test_training(size):
    launch(__file__, size)


def network():
    """The last layer's rows do not divide among the ranks."""
    return nn.Sequential(
        nn.LayerNorm(8),
        nn.Linear(8, 16),
        nn.GELU("tanh"),
        nn.Linear(16, 8),
        nn.Tanh(),
        nn.Linear(8, 3),
    )


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compare_training(parallelize, share, shares, tolerances=CLOSE):
    """This rank gets part `share` of each batch, of `shares` parts."""
    reference = network()
    model = parallelize(copy.deepcopy(reference).npu())
    optimizers = [
        torch.optim.SGD(m.parameters(), 0.1, 0.9, foreach=False) for m in (reference, model)
    ]
    for _ in range(3):
        x, y = torch.randn(8, 4, 8), torch.randn(8, 4, 3)
        expected = F.mse_loss(reference(x), y)
        loss = F.mse_loss(model(x.chunk(shares)[share].npu()), y.chunk(shares)[share].npu())
        expected.backward()
        loss.backward()
        dist.all_reduce(mean := loss.detach().clone(), dist.ReduceOp.AVG)
        same(mean, expected, **tolerances)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            same(whole(ours.grad), theirs.grad, **tolerances)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def shard_layers(model, **options):
    for layer in (model[1], model[3], model):
        fully_shard(layer, **options)
    return model


def split_layers(model, mesh):
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


@case
def data_parallel(rank, size):
    def with_hook(model):
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return model

    def with_unused(model):
        return DistributedDataParallel(model, [rank], find_unused_parameters=True)

    compare_training(lambda model: DistributedDataParallel(model, bucket_cap_mb=1e-4), rank, size)
    compare_training(with_unused, rank, size)
    compare_training(with_hook, rank, size, {"rtol": 1e-2, "atol": 1e-3})


@case
def fully_sharded(rank, size):
    compare_training(shard_layers, rank, size)


@case
def tensor_parallel(rank, size):
    mesh = init_device_mesh("npu", (size,))
    compare_training(lambda model: split_layers(model, mesh), 0, 1)

    def with_sequence_parallel(model):
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].chunk(size, 1)[rank])
        plan = {
            "0": SequenceParallel(),
            "1": ColwiseParallel(input_layouts=Shard(1)),
            "3": RowwiseParallel(),
        }
        return parallelize_module(model, mesh, plan)

    compare_training(with_sequence_parallel, 0, 1)


@case
def two_dimensions(rank, size):
    if size < 4:
        return
    mesh = init_device_mesh("npu", (2, 2), mesh_dim_names=("data", "tensor"))
    compare_training(lambda model: shard_layers(model, mesh=mesh), rank, size)
    compare_training(
        lambda model: shard_layers(split_layers(model, mesh["tensor"]), mesh=mesh["data"]),
        mesh.get_local_rank("data"),
        2,
    )


@case
def a_checkpoint_loads_on_twice_the_ranks(rank, size):
    def step(model, optimizer, x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def with_optimizer(model):
        return model, torch.optim.SGD(model.parameters(), 0.1, 0.9)

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    savers = DeviceMesh("npu", list(range(max(size // 2, 1))))
    reference, fresh, x = with_optimizer(network()), network(), torch.randn(4, 8)
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        if savers.get_coordinate() is not None:
            saved = with_optimizer(shard_layers(copy.deepcopy(reference[0]).npu(), mesh=savers))
            step(*saved, x.npu())
            checkpoint.save(
                state_of(*saved), checkpoint_id=folder[0], process_group=savers.get_group()
            )
        dist.barrier()
        loaded = with_optimizer(shard_layers(fresh.npu()))
        checkpoint.load(state := state_of(*loaded), checkpoint_id=folder[0])
        set_state_dict(
            *loaded, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        dist.barrier()

    # A second step shows that the momentum came along.
    step(*loaded, x.npu())
    for _ in range(2):
        step(*reference, x)
    same([whole(p) for p in loaded[0].parameters()], list(reference[0].parameters()), **CLOSE)


@case
def experts(rank, size):
    expert_parallel.train(steps=3, crowd_first_rank=False)  # It compares with one process.
    layer = expert_parallel.train(steps=2, crowd_first_rank=True)
    for parameter in layer.experts.parameters():
        assert parameter.grad.shape == parameter.shape
        assert parameter.grad.any().item() == (rank == 0)


@case
def batch_norm(rank, size):
    """The batches differ in size, and one may be empty."""
    counts = [3, 5, 0, 1][:size]
    x, grad = torch.randn(2, sum(counts), 4, 5)
    x = (x + 10).requires_grad_()
    reference = nn.BatchNorm1d(4, momentum=0.3)
    nn.init.normal_(reference.weight), nn.init.normal_(reference.bias)
    untrained = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference))
    expected = reference(x)
    expected.backward(grad)

    def ours(norm, x):
        state = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
        return SyncBatchNorm.apply(x, *state, norm.eps, norm.momentum, dist.group.WORLD, size)

    for run in (ours, nn.SyncBatchNorm.__call__):
        norm = copy.deepcopy(untrained).npu()
        part = x.detach().split(counts)[rank].npu().requires_grad_()
        out = run(norm, part)
        out.backward(grad.split(counts)[rank].npu())
        same(out, expected.split(counts)[rank], **CLOSE)
        if counts[rank]:
            same(part.grad, x.grad.split(counts)[rank], **CLOSE)
        same(norm.running_mean, reference.running_mean, **CLOSE)
        same(norm.running_var, reference.running_var, **CLOSE)
        for parameter, theirs in zip(norm.parameters(), reference.parameters(), strict=True):
            dist.all_reduce(summed := parameter.grad if counts[rank] else torch.zeros(4).npu())
            same(summed, theirs.grad, rtol=1e-4, atol=1e-4)

    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ours(norm, torch.ones(int(rank == 0), 4).npu())


@case
def context(rank, size):
    mesh = init_device_mesh("npu", (size,))
    attend = F.scaled_dot_product_attention
    for causal in (False, True):
        *inputs, grad = torch.randn(4, 2, 2, 16, 8)
        expected = attend(*(x.requires_grad_() for x in inputs), is_causal=causal, scale=0.2)
        expected.backward(grad)

        buffers = [x.detach().npu() for x in (*inputs, grad)]
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4):
            assert buffers[0].shape[2] == 16 // size
            parts = [x.clone().requires_grad_() for x in buffers[:3]]
            out = F.scaled_dot_product_attention(*parts, is_causal=causal, scale=0.2)
            out.backward(buffers[3])
        got = context_parallel_unshard(mesh, [out, *(x.grad for x in parts)], [2] * 4)
        same(got, [expected, *(x.grad for x in inputs)], **CLOSE)
        same(buffers[3], grad)
    assert F.scaled_dot_product_attention is attend


@case
def stages(rank, size):
    if size != 2:
        return
    reference = network()
    x, y = torch.randn(8, 8), torch.randn(8, 3)
    F.mse_loss(reference(x), y).backward()
    model = copy.deepcopy(reference).npu()
    model.zero_grad()
    pipe = pipeline(model, (x[:2].npu(),), split_spec={"3": SplitPoint.BEGINNING})
    stage = pipe.build_stage(rank, torch.device("npu", rank))
    schedule = Schedule1F1B(stage, 4, F.mse_loss)
    schedule.step(x.npu()) if rank == 0 else schedule.step(target=y.npu())
    for name, parameter in stage.submod.named_parameters():
        same(parameter.grad, reference.get_parameter(name).grad, **CLOSE)
