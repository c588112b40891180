"""Code written for CUDA. transfer_to_npu changes the process, so test_transfer.py runs this."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.cuda.amp import GradScaler, autocast

import torch_npu
from support import ENGINE

NPU = torch.device("npu:0")


def test_devices():
    x = torch.ones(2)
    made = [
        torch.zeros(2, device="cuda"),
        torch.randn_like(x, device=torch.device("cuda:0")),
        torch.arange(2, device=0),
        torch.fft.fftfreq(2, device="cuda"),
        torch.cuda.FloatTensor([1]),
        x.cuda(),
        x.cuda(device=torch.device("cuda", 0), non_blocking=True),
        x.to("cuda", torch.float16),
        x.type(torch.cuda.FloatTensor),
        x.new_zeros(2, device="cuda"),
        nn.Linear(2, 2, device="cuda").weight,
        nn.Linear(2, 2).cuda().weight,
        nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight,
        nn.LazyLinear(2).to("cuda")(x.cuda()),
    ]
    with torch.device("cuda"):
        made.append(torch.ones(2))
    assert [tensor.device for tensor in made] == [NPU] * len(made)
    assert made[0].is_cuda and not x.is_cuda and x.cuda(1).device == torch.device("npu:1")
    assert torch.device("cuda").type == "cuda"


def test_what_ascend_gets_wrong_is_refused(tmp_path):
    torch.save(torch.ones(2), file := tmp_path / "cuda.pt")
    assert torch.load(file).tolist() == torch.load(f=str(file)).tolist() == [1, 1]
    assert torch.asarray([1], device="npu").device == NPU
    start = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    for kind, words, call in [
        (FileNotFoundError, "npu.pt", lambda: torch.load(str(file))),
        (FileNotFoundError, "npu.pt", lambda: torch.from_file(str(file))),
        (AssertionError, "asarray", lambda: torch.asarray([1], device="cuda")),
        (AssertionError, "type", lambda: torch.ones(2).type("torch.cuda.FloatTensor")),
        (RuntimeError, "NCCL", lambda: dist.init_process_group("NCCL", **start)),
        (AttributeError, "device_id", lambda: dist.init_process_group(device_id=0, **start)),
    ]:
        with pytest.raises(kind, match=f"{words}.*transfer-to-npu"):
            call()


def test_storages():
    assert torch.UntypedStorage(4, device="cuda").device == NPU
    assert torch.ones(2).cuda()._typed_storage().is_cuda


def test_runtime():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    assert torch.cuda.get_device_name("cuda:1") == torch.npu.get_device_name()
    stream = torch.cuda.Stream(device="cuda:1")
    with torch.cuda.device("cuda:1"), torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream == torch.npu.current_stream(1)
    assert isinstance(stream, torch.cuda.Stream) and torch.cuda.CUDAGraph is torch.npu.NPUGraph
    assert isinstance(torch.cuda.Event(), torch.Event)
    assert torch.Event("cuda").device.type == torch.Generator("cuda").device.type == "npu"
    assert isinstance(torch.default_generator, torch.Generator)
    kept = torch.ones(1000, device="cuda")
    assert torch.cuda.memory_allocated() == torch.npu.memory_allocated() > kept.nbytes
    torch.cuda.manual_seed(1)
    with torch.random.fork_rng(devices=[0]):
        first = torch.rand(3, device="cuda")
    assert torch.rand(3, device="cuda").equal(first)


def test_libraries_that_know_npu_do_not_see_cuda():
    assert not eval("torch.cuda.is_available()", {"torch": torch, "__name__": "accelerate.state"})


@pytest.mark.parametrize("legacy", [True, False])
def test_mixed_precision_training(legacy):
    model = nn.Linear(4, 1).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scaler = GradScaler(128.0) if legacy else torch.amp.GradScaler(init_scale=128.0)
    x, losses = torch.randn(32, 4).cuda(), []
    for _ in range(30):
        optimizer.zero_grad()
        with autocast() if legacy else torch.autocast("cuda"):
            out = model(x)
        losses.append((out - x[:, :1]).square().mean())
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert out.dtype == torch.float16 and scaler.get_scale() == 128 and losses[-1] < losses[0] / 3


def test_checkpoints(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
        torch.save(torch.arange(3), file := io.BytesIO())
    for location, device in ((None, "npu:1"), ("cuda:0", "npu:0"), ({"cuda:1": "cpu"}, "cpu")):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        assert (str(loaded.device), loaded.tolist()) == (device, [0, 1, 2])


def test_nccl_means_hccl(tmp_path):
    assert dist.is_nccl_available()
    dist.init_process_group("nccl", f"file://{tmp_path}/nccl", world_size=1, rank=0)
    try:
        assert dist.get_backend() == dist.get_backend(dist.new_group(backend="nccl")) == "hccl"
        assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "hccl"
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(), device_ids=["cuda:0"])
        model(torch.ones(2).cuda()).backward()
        assert model.module.weight.grad.tolist() == [[1, 1]]
        assert dist.device_mesh.init_device_mesh("cuda", (1,)).device_type == "npu"
    finally:
        dist.destroy_process_group()


def test_profiler(tmp_path):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA],
        on_trace_ready=torch.profiler.tensorboard_trace_handler(str(tmp_path)),
    ) as profile:
        torch.ones(3).cuda().sin()
    assert isinstance(profile, torch_npu.profiler.profile)
    assert ",sin," in next(tmp_path.glob("*/*/kernel_details.csv")).read_text()


def test_compile():
    def function(x):
        offset = torch.arange(4, device="cuda") + torch.ones(4).to("cuda") + torch.ones(4).cuda()
        scale = 2 if x.is_cuda and torch.cuda.is_available() else 0
        with autocast():
            half = x[None] @ x[:, None]
        return (x * scale + offset).sin(), half

    x = torch.randn(4, device="cuda", requires_grad=True)
    expected = (x.cpu() * 2 + torch.arange(4) + 2).sin()
    # Only on a GPU does Inductor use what is patched, and its C++ builds are slow.
    backend = "inductor" if ENGINE == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    out, half = compiled(x)
    assert half.dtype == torch.float16
    torch.testing.assert_close(out.cpu(), expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, expected)))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)
