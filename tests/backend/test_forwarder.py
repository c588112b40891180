"""Standard operators on npu tensors: what a plain forwarder would get wrong."""

import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from support import ENGINE, host_only, run_python


def on_both(function, *tensors):
    """The function's result and gradients on npu must be the CPU's."""
    outcomes = []
    for device in ("npu", "cpu"):
        inputs = [t.detach().to(device).requires_grad_(t.is_floating_point()) for t in tensors]
        result = function(*inputs)
        assert result.device.type == device
        leaves = [t for t in inputs if t.requires_grad]
        grads = torch.autograd.grad(result.square().sum(), leaves) if result.requires_grad else []
        outcomes.append([t.cpu() for t in (result, *grads)])
    torch.testing.assert_close(*outcomes, rtol=5e-3, atol=5e-3)


def test_moving_a_module_keeps_weights_tied():
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
    weight = model[1].weight = model[0].weight
    for device in ("npu:0", "npu:1", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert weight.device == torch.device(device)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_data_can_be_assigned_across_devices(requires_grad):
    tensor = torch.zeros(2, requires_grad=requires_grad)
    tensor.data = torch.ones(3, device="npu")
    assert (tensor + 1).tolist() == [2, 2, 2]
    assert tensor.is_npu


def test_a_lazy_module_moves_and_initialises():
    assert nn.LazyLinear(3).npu()(torch.ones(2, 5, device="npu")).shape == (2, 3)


def test_a_grown_storage_keeps_its_data_for_all_views():
    tensor = torch.arange(4.0, device="npu")
    view = tensor[1:3]
    tensor.resize_(100_000)
    assert tensor[:4].tolist() == [0, 1, 2, 3]
    view.add_(10)
    assert tensor[:4].tolist() == [0, 11, 12, 3]


def test_a_failed_resize_changes_nothing():
    tensor = torch.arange(4.0, device="npu")
    with pytest.raises(torch.OutOfMemoryError):
        tensor.resize_(1 << 44)
    assert tensor.tolist() == [0, 1, 2, 3]


def test_set_leaves_a_shared_storage_alone():
    tensor = torch.arange(4.0, device="npu")
    other = tensor[:]
    tensor.set_()
    assert (tensor.numel(), other.tolist()) == (0, [0, 1, 2, 3])
    assert tensor.set_(other).is_set_to(other)
    assert tensor.set_(other.untyped_storage(), 1, (2,), (2,)).tolist() == [1, 3]
    assert tensor.set_(other.untyped_storage()).tolist() == [0, 1, 2, 3]


def test_a_lazy_clone_is_independent():
    tensor = torch.ones(3, device="npu")
    clone = tensor._lazy_clone().add_(1)
    assert (tensor.tolist(), clone.tolist()) == ([1] * 3, [2] * 3)


def test_out_is_resized():
    out = torch.empty(0, device="npu")
    torch.add(torch.ones(1000, device="npu"), 1, out=out)
    assert out.cpu().equal(torch.full((1000,), 2.0))


@host_only
def test_out_stays_usable_after_its_kernel_resized_it_and_threw():
    out = torch.empty(0, device="npu")
    zeros = torch.zeros(9000, dtype=torch.int32, device="npu")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.remainder(zeros, zeros, out=out)
    assert out.untyped_storage().nbytes() >= out.nbytes > 0
    assert out.fill_(1).sum().item() == out.numel()


def test_conjugate_and_negative_bits_reach_the_kernels():
    z = torch.randn(3, 3, dtype=torch.complex64)
    for function in (
        lambda t: t.conj() * t,
        lambda t: t.conj().imag * 2,
        lambda t: torch.empty_like(t).conj().copy_(t).resolve_conj(),
        lambda t: t.clone().conj_physical_(),
    ):
        torch.testing.assert_close(function(z.npu()).cpu(), function(z))
    assert z.npu().conj().cpu().equal(z.conj())


def test_zero_tensors_flow_through_autograd_and_functorch():
    on_both(lambda x: x.sgn() + x, torch.randn(5))
    on_both(torch.func.jacfwd(lambda v: v.sin() * v.sum()), torch.randn(4))
    on_both(torch.func.vmap(torch.func.grad(lambda v: v.exp().sum())), torch.randn(3, 2))
    on_both(torch.func.hessian(lambda v: (v**3).sum()), torch.randn(3))


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_convolution(convolve, groups):
    weight = torch.randn(4, 4 // groups, 3, 3) / 6
    on_both(lambda x, w: convolve(x, w, groups=groups) / 4, torch.randn(2, 4, 6, 6), weight)


def test_mode_with_out():
    values = torch.empty(0, device="npu")
    indices = torch.empty(0, dtype=torch.long, device="npu")
    torch.mode(torch.tensor([[1.0, 2, 2], [3, 3, 4]], device="npu"), out=(values, indices))
    assert values.tolist() == [2, 3]


def test_histc_counts_integers():
    counts = torch.tensor([0, 3, 3, 1], device="npu").histc(4, 0, 3)
    assert (counts.dtype, counts.tolist()) == (torch.int64, [1, 1, 0, 2])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_networks(kind, bias):
    networks = {"cpu": kind(5, 6, num_layers=2, bias=bias, bidirectional=True)}
    networks["npu"] = copy.deepcopy(networks["cpu"]).npu()
    sequence = torch.randn(4, 3, 5)
    for device, network in networks.items():
        packed = nn.utils.rnn.pack_padded_sequence(sequence.to(device), [4, 3, 1])
        network(packed)[0].data.square().sum().backward()
    for ours, theirs in zip(*(n.parameters() for n in networks.values()), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad.cpu(), rtol=1e-3, atol=1e-4)
    on_both(lambda x: networks[x.device.type](x)[0], sequence)


def test_the_steps_of_sync_batch_norm_equal_batch_norm():
    x, grad, weight, bias = (
        torch.randn(6, 3, 4),
        torch.randn(6, 3, 4),
        torch.randn(3),
        torch.randn(3),
    )
    leaves = [t.clone().requires_grad_() for t in (x, weight, bias)]
    running = [torch.zeros(3), torch.ones(3)]
    expected = F.batch_norm(leaves[0], *running, *leaves[1:], training=True)
    expected.backward(grad)

    x, grad, weight, bias = (t.npu() for t in (x, grad, weight, bias))
    means, invstds = zip(*(torch.batch_norm_stats(p, 1e-5) for p in x.split([2, 4])), strict=True)
    ours = [torch.zeros(3, device="npu"), torch.ones(3, device="npu")]
    counts = torch.tensor([8.0, 16.0], device="npu")
    mean, invstd = torch.batch_norm_gather_stats_with_counts(
        x, torch.stack(means), torch.stack(invstds), *ours, 0.1, 1e-5, counts
    )
    out = torch.batch_norm_elemt(x, weight, bias, mean, invstd, 1e-5)
    *sums, weight_grad, bias_grad = torch.batch_norm_backward_reduce(
        grad, x, mean, invstd, weight, True, True, True
    )
    x_grad = torch.batch_norm_backward_elemt(grad, x, mean, invstd, weight, *sums, counts.int())
    torch.testing.assert_close(
        [t.cpu() for t in (out, *ours, x_grad, weight_grad, bias_grad)],
        [expected, *running, *(leaf.grad for leaf in leaves)],
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_tensors(layout, device):
    dense, other = torch.randn(5, 4).relu(), torch.randn(4, 3)
    sparse = dense.to_sparse(layout=layout).to(device)
    assert (sparse.layout, sparse.device) == (layout, torch.device(device))
    if layout == torch.sparse_csr:
        torch.testing.assert_close((sparse @ other.to(device)).cpu(), dense @ other)
    torch.testing.assert_close(sparse.add_(sparse).cpu().to_dense(), 2 * dense)
    assert dense.to(device).to_sparse(layout=layout).to_dense().cpu().equal(dense)


def test_sparse_gradients():
    on_both(lambda a, b: (a.to_sparse() * 2).to_dense() @ b, torch.randn(3, 4), torch.randn(4, 2))
    embedding = nn.Embedding(6, 2, sparse=True).npu()
    before = embedding.weight.detach().cpu()
    embedding(torch.tensor([1, 1, 4], device="npu")).sum().backward()
    torch.optim.SGD(embedding.parameters(), lr=1).step()
    torch.testing.assert_close(
        before - embedding.weight.cpu(), torch.tensor([[0.0, 2, 0, 0, 1, 0]] * 2).T
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_nested_tensors_and_the_encoder_fast_path():
    parts = [torch.randn(2, 3), torch.randn(4, 3)]
    nested = torch.nested.nested_tensor(parts).to("npu")
    assert nested._nested_tensor_size().is_cpu
    torch.testing.assert_close([t.cpu() for t in (nested * 2).unbind()], [2 * t for t in parts])

    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2
    ).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = encoder(x, src_key_padding_mask=padding)
    actual = encoder.npu()(x.npu(), src_key_padding_mask=padding.npu())
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("head", [20, 64])
def test_attention_reaches_the_fused_kernels(backend, head):
    if backend != "FLASH_ATTENTION" and (ENGINE == "host" or head % 8):
        pytest.skip("the engine has no such kernel")
    inputs = [torch.randn(2, 2, 48, head).bfloat16() for _ in range(3)]
    ours = [t.npu().requires_grad_() for t in inputs]
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
        out = F.scaled_dot_product_attention(*ours, is_causal=True)
    copied = out.grad_fn.name() == "CloneBackward0"  # To make it contiguous.
    assert (
        "ScaledDotProduct" in (out.grad_fn.next_functions[0][0] if copied else out.grad_fn).name()
    )
    theirs = [t.double().requires_grad_() for t in inputs]
    expected = F.scaled_dot_product_attention(*theirs, is_causal=True)
    torch.testing.assert_close(
        [t.cpu().double() for t in (out, *torch.autograd.grad(out.sum(), ours))],
        [expected, *torch.autograd.grad(expected.sum(), theirs)],
        rtol=3e-2,
        atol=3e-2,
    )


def test_attention_memory_is_linear_by_default():
    query = torch.randn(1, 1, 2048, 16, device="npu")
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    F.scaled_dot_product_attention(query, query, query)
    assert torch.npu.max_memory_allocated() - before < 2048 * 2048


@pytest.mark.parametrize(
    "call",
    [
        lambda npu, other: npu + other,
        lambda npu, other: other * npu,
        lambda npu, other: npu @ other,
        lambda npu, other: torch.cat([npu, other]),
        lambda npu, other: torch.add(npu, npu, out=other),
        lambda npu, other: other[0].add_(npu[0]),
        lambda npu, other: other[npu.long()].add(npu),
        lambda npu, other: torch._foreach_add_([npu], [other]),
    ],
)
@pytest.mark.parametrize("other", ["cpu", "npu:1"])
def test_mixing_devices_is_refused(call, other):
    with pytest.raises(RuntimeError, match=r"(?s)same device.*ERR01001"):
        call(torch.ones(2, device="npu:0"), torch.ones(2, device=other))


def test_the_cpu_arguments_that_accelerators_take():
    x = torch.arange(4.0, device="npu")
    assert (x * torch.tensor(2.0)).tolist() == [0, 2, 4, 6]
    assert torch.ops.aten.index(x, [torch.tensor([3, 0])]).tolist() == [3, 0]

    parameter = nn.Parameter(x.clone())
    parameter.grad = torch.ones_like(x)
    torch.optim.Adam([parameter], lr=torch.tensor(0.5), fused=True).step()
    torch.testing.assert_close(parameter.detach(), x - 0.5)

    targets, lengths = torch.tensor([[1, 2]]), (torch.tensor([5]), torch.tensor([2]))
    on_both(
        lambda p: F.ctc_loss(p.log_softmax(2), targets.to(p.device), *lengths), torch.randn(5, 1, 3)
    )


@pytest.mark.parametrize(
    "call", [torch.sum, torch.Tensor.cpu, torch.Tensor.zero_, torch.Tensor.clone]
)
def test_a_freed_storage_is_refused_and_can_be_refilled(call):
    tensor = torch.ones(1000, device="npu")
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="needs 4000 bytes but its storage has 0"):
        call(tensor)
    tensor.untyped_storage().resize_(4000)
    assert tensor.fill_(2).sum().item() == 2000


def test_a_slice_of_a_storage_shares_its_bytes():
    tensor = torch.zeros(8, dtype=torch.uint8, device="npu")
    torch.empty(0, dtype=torch.uint8, device="npu").set_(tensor.untyped_storage()[2:5]).fill_(7)
    assert tensor.tolist() == [0, 0, 7, 7, 7, 0, 0, 0]


def test_threads_share_a_tensor():
    shared, wrong = torch.ones(64, device="npu"), []

    def read():
        wrong.extend(i for i in range(300) if not shared.is_npu or (shared * 2).sum().item() != 128)

    threads = [threading.Thread(target=read) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_inference_mode():
    parameter = nn.Parameter(torch.ones(3, device="npu"))
    with torch.inference_mode():
        result = (parameter * 2).add_(1)
    assert result.is_inference()
    assert (result + 1).tolist() == [4, 4, 4]
    assert not (parameter * 2).is_inference()


def test_deterministic_mode_fills_new_memory():
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(3, device="npu").isnan().all()
        assert torch.empty(1, dtype=torch.int16, device="npu").item() == 32767
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_operator_with_only_a_cpu_kernel_falls_back(monkeypatch):
    with torch.library._scoped_library("third_party", "DEF") as library:
        library.define("triple(Tensor x) -> Tensor")
        library.impl("triple", lambda x: torch.from_numpy(3 * x.numpy()), "CPU")
        x = torch.ones(2, device="npu:1")
        with pytest.warns(UserWarning, match="will fall back to run on the CPU"):
            result = torch.ops.third_party.triple(x)
        assert (result.device, result.tolist()) == (x.device, [3, 3])
        monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
        with pytest.raises(RuntimeError, match=r"triple.*TORCH_NPU_FALLBACK_CPU_DISABLE"):
            torch.ops.third_party.triple(x)


def test_cpu_work_is_not_counted_or_changed():
    run_python("""
        x = torch.randn(4, 8, 16, 16, requires_grad=True)
        torch.nn.Conv2d(8, 8, 3)(x).sum().backward()
        assert not torch.npu.is_initialized()
        kept = torch.ones(1, device="npu")
        big = torch.ones(1 << 22)
        assert torch.npu.memory_reserved() < 4 << 20
    """)


VIEWS = [
    lambda t: t.transpose(0, -1),
    lambda t: t[..., ::2],
    lambda t: t[1:],
    lambda t: t.unsqueeze(1),
    lambda t: t.flip(0),
    lambda t: t.reshape(-1),
]
WRITES = [lambda t: t.mul_(2), lambda t: t.copy_(t.cumsum(0)), lambda t: t.clamp_(max=5)]


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=3),
    st.lists(st.sampled_from(VIEWS), max_size=4),
    st.sampled_from(WRITES),
)
def test_writes_through_any_view_match_the_cpu(shape, views, write):
    bases = [torch.randint(9, shape)]
    bases.append(bases[0].npu())
    for tensor in bases:
        for view in views:
            tensor = view(tensor)  # noqa: PLW2901
        write(tensor)
    assert bases[1].cpu().equal(bases[0])


def test_an_alias_is_reused_across_shapes_dtypes_and_modes():
    base = torch.randn(4, 6)
    views = [
        lambda x: x,
        lambda x: x.t(),
        lambda x: x[1:, 2:],
        lambda x: x.view(torch.int32),
        lambda x: x.view(torch.complex64).conj(),
        lambda x: x.view(torch.complex64),
        lambda x: x._neg_view(),
    ]
    on_npu = base.npu()
    for first in views:
        for second in views:
            with torch.inference_mode():
                first(on_npu) + 1
            for op in (lambda x: x + x, lambda x: x.flip(0)):  # Unboxed, and boxed.
                assert op(second(on_npu)).cpu().equal(op(second(base)))


def test_spare_aliases_keep_no_bytes_however_many_a_call_needs():
    def active():
        torch.npu.synchronize()
        return torch.npu.memory_stats()["active_bytes.all.current"]

    def work():
        parts = [torch.full((3,), float(i), device="npu") for i in range(1500)]
        sums.append(torch.cat(torch._foreach_add(parts, parts)).sum().item())

    gc.collect()
    sums, before = [], active()
    work()
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert sums == [3 * 1500 * 1499] * 2 and active() <= before


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_list_that_the_caller_keeps_is_left_alone():
    @torch.jit._script.script  # Later versions of PyTorch have no public name for it.
    def joined(parts: list[torch.Tensor]):
        return torch.cat(parts), parts

    whole, parts = joined([torch.ones(2, device="npu"), torch.zeros(1, device="npu")])
    assert whole.tolist() == [1, 1, 0] and all(part.is_npu for part in parts)


def test_a_kernel_sees_requires_grad_after_its_alias_was_used_without():
    weight, bags = torch.randn(5, 3), torch.tensor([[0, 2], [4, 4]])

    def gradient(weight, bags):
        with torch.inference_mode():
            weight * 2
        torch.nn.functional.embedding_bag(
            bags, weight.requires_grad_(), mode="max"
        ).sum().backward()
        return weight.grad.cpu()

    assert gradient(weight.npu(), bags.npu()).equal(gradient(weight, bags))


@pytest.mark.filterwarnings("error:Device do not support double")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [torch.quantile, torch.nanquantile])
def test_quantiles_round_their_ranks_as_on_the_cpu(function, mode):
    # In float32, 0.6 * 5 is 3. In float64 it is just over.
    x, q = torch.arange(6.0), torch.tensor([0.6])
    with mode():
        for ours, theirs in (0.6, 0.6), (q.npu(), q):
            actual = function(x.npu(), ours, interpolation="higher")
            assert torch.equal(actual.cpu(), function(x, theirs, interpolation="higher"))


@pytest.mark.filterwarnings("ignore:.*fall back")
def test_a_view_that_has_only_a_cpu_kernel_is_refused():
    with torch.library._scoped_library("only_on_cpu", "DEF") as library:
        library.define("first(Tensor(a) x) -> Tensor(a)")
        library.impl("first", lambda x: x[0], "CPU")
        with pytest.raises(RuntimeError, match="view operator"):
            torch.ops.only_on_cpu.first(torch.ones(2, 2, device="npu"))
