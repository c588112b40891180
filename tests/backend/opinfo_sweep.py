"""Compares PyTorch's float32 OpInfo operators on npu with the CPU, forward and gradient.

On the host engine that tests the forwarder. On the cuda engine the kernels differ too, so what
PyTorch's own comparison of the two, test_compare_cpu, excuses is left out.

Usage: opinfo_sweep.py SHARD SHARDS [NAME...]. Prints each mismatch, and fails if there is one.
"""

import contextlib
import functools
import importlib.util
import itertools
import sys
import types
import unittest
import warnings

if not importlib.util.find_spec("expecttest"):  # OpInfo imports it, for this class alone.
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import torch_npu

# Their values are whatever the memory held.
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
# Arguments that every accelerator wants on the CPU.
STAYS_ON_CPU = {"tensor_split": 1}
ON_GPU = torch_npu._C._engine_name() == "cuda"
# Of results and of gradients. A GPU sums in another order.
TOLERANCES = (1e-3, 1e-2) if ON_GPU else (1e-4, 1e-4)
# CUDA compiles or loads a kernel for each new kind of sample.
SAMPLES = 3 if ON_GPU else None
UNLIKE_ON_GPU = {
    # The CPU's samples name the GPU itself, or ask for what only LAPACK has.
    *("to", "linalg.lstsq", "linalg.ldl_factor", "linalg.ldl_factor_ex", "linalg.ldl_solve"),
    "sparse.mm",  # Only the CPU has its form with `reduce`.
    # They keep other statistics for their backward pass.
    *("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"),
    # The order of the eigenvalues is open, and so is the rank of a singular matrix.
    *("linalg.eig", "linalg.eigvals", "linalg.pinv"),
}
# Their gradients are as ill-conditioned as their random matrices.
FACTORISING = ("linalg.", "cholesky", "lu", "pinverse", "svd", "qr", "logdet", "triangular_solve")

encoded = torch_npu.HiFloat8Tensor.to_hifloat8
# Tensors whose bytes are not their values: how to make one on npu, and its like on the CPU.
FORMS = {
    "negated": (lambda x: torch._neg_view(-x), lambda x: x),
    "hifloat8": (encoded, lambda x: encoded(x).cpu()),
    "zero": (lambda x: torch._efficientzerotensor(x.shape, device=x.device), torch.zeros_like),
}
# PyTorch's own algebra of zero tensors takes 0 * inf for 0, and promotes numbers otherwise.
UNLIKE_ZEROS = {"__rdiv__", "nn.functional.rms_norm", "nn.functional.margin_ranking_loss"}


def is_comparable(op):
    if op.name.startswith("jiterator") or not op.supports_dtype(torch.float32, "cpu"):
        return False
    return not ON_GPU or (
        op.name not in UNLIKE_ON_GPU
        and op.supports_dtype(torch.float32, "cuda")
        and not any(
            note.is_active("TestCommon", "test_compare_cpu", "cuda", torch.float32, {})
            for note in op.decorators
            if hasattr(note, "is_active") and (note.test_name or note in op.skips)
        )
    )


def is_differentiable(op):
    devices = ("cpu", "cuda") if ON_GPU else ("cpu",)
    supported = all(torch.float32 in op.supported_backward_dtypes(on) for on in devices)
    return op.supports_autograd and supported and not (ON_GPU and op.name.startswith(FACTORISING))


def copy_to(device, form, value):
    """Keeps strides, offset and the rest of the storage, which as_strided can see."""
    if isinstance(value, torch.device | str) and str(value) == "cpu":
        return type(value)(device)
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout == torch.strided:
        whole = value.new_empty(0).set_(value.untyped_storage()).detach().to(device, copy=True)
        whole = form(whole) if form and whole.dtype == torch.float32 else whole
        copy = whole.as_strided(value.shape, value.stride(), value.storage_offset()).detach()
    else:
        copy = value.detach().to(device, copy=True)
    return copy.requires_grad_(value.requires_grad and not form)


def evaluate(op, sample, device, form=None, call=None):
    """The operator's results, and then the gradients of a weighted sum of them."""
    move = functools.partial(tree_map, functools.partial(copy_to, device, form))
    args = [sample.input, *sample.args]
    args = [
        value if STAYS_ON_CPU.get(op.name) == i else move(value) for i, value in enumerate(args)
    ]
    kwargs = move(sample.kwargs)
    results = (call or op)(*args, **kwargs)
    if (op.name, device) == ("native_batch_norm", "cpu") and not args[5] and args[3] is not None:
        # Outside training the CPU gives no statistics, and an accelerator the running ones.
        results = results[0], args[3].detach(), (args[4].detach() + args[7]).rsqrt()
    defined = sample.output_process_fn_grad(results)  # Without a sign that is arbitrary, say.
    results = defined if ON_GPU else results

    def needing_grad(values):
        return [v for v in tree_leaves(values) if isinstance(v, torch.Tensor) and v.requires_grad]

    outputs = needing_grad(defined)
    inputs = needing_grad((args, kwargs))
    if not (outputs and inputs):
        return tree_leaves(results), []
    loss = 0
    for output in outputs:
        dense = output.to_dense().reshape(-1)
        loss = loss + (dense * torch.linspace(0.5, 1.5, len(dense)).to(dense.device)).sum().real
    return tree_leaves(results), torch.autograd.grad(loss, inputs, allow_unused=True)


def check_sample(op, sample, queued):
    """Returns whether gradients were compared."""
    expected = evaluate(op, sample, "cpu")
    torch.npu.manual_seed(0)
    with torch.npu.stream(torch.npu.Stream()) if queued else contextlib.nullcontext():
        actual = evaluate(op, sample, "npu")
        torch.npu.synchronize()
    compare(op, actual, expected)
    return bool(expected[1])


def check_forms(op, sample):
    """Each gives what its like does, in place too, or raises."""

    def in_place(stored, x, *args, **kwargs):
        op.inplace_variant(x, *args, **kwargs)
        return stored(x) if x.is_cpu and x.dtype == torch.float32 else x

    for name, (special, like) in FORMS.items():
        if name == "zero" and op.name in UNLIKE_ZEROS:
            continue
        writes = op.inplace_variant and not sample.broadcasts_input and name != "zero"
        for call in [op, functools.partial(in_place, like)] if writes else [op]:
            torch.npu.manual_seed(0)
            try:
                expected = evaluate(op, sample, "cpu", like, call)
                actual = evaluate(op, sample, "npu", special, call)
                torch.npu.synchronize()
            except RuntimeError:
                continue
            try:
                compare(op, actual, expected)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None


def compare(op, actual, expected):
    values_differ = op.name in UNINITIALISED or torch.npu._get_rng_state_offset() != 0

    sides = zip(("result", "gradient"), TOLERANCES, actual, expected, strict=True)
    for kind, tolerance, ours, theirs in sides:
        for a, b in zip(ours, theirs, strict=True):
            if not isinstance(b, torch.Tensor):
                assert a == b or (a != a and b != b), f"{kind} {a} is not {b}"
            elif values_differ:
                assert (a.shape, a.dtype) == (b.shape, b.dtype), f"{kind} of another form"
            else:
                torch.testing.assert_close(
                    a.cpu(), b, rtol=tolerance, atol=tolerance, equal_nan=True
                )


def main():
    warnings.simplefilter("ignore")
    # PyTorch 2.16 rewinds the generator after a random operator, which would hide that it drew.
    torch.npu.set_rng_state = lambda _state: None
    shard, shards, names = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    torch.npu.conv.allow_hf32 = False
    operators = [op for op in op_db if is_comparable(op)]
    operators = [op for op in operators if not names or op.name in names][shard::shards]
    samples = with_gradients = failures = 0
    for op in operators:
        compared, index = False, None
        try:
            inputs = op.sample_inputs("cpu", torch.float32, requires_grad=is_differentiable(op))
            for index, sample in enumerate(itertools.islice(inputs, SAMPLES)):
                # Every other sample goes through a stream's queue.
                compared |= check_sample(op, sample, queued=index % 2 == 1)
                samples += 1
                if index < 2 and not ON_GPU:  # A GPU's kernels differ where values are all zero.
                    check_forms(op, sample)
        except Exception as error:
            failures += 1
            print(f"{op.full_name}, sample {index}: {error!r:.400}", flush=True)
        with_gradients += compared
    print(f"{len(operators)} operators, {with_gradients} with gradients, {samples} samples")
    return 1 if failures or not samples else 0


if __name__ == "__main__":
    sys.exit(main())
