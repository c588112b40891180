"""What the cuda engine compiles, as far as a machine without a GPU can check it.

Each kernel of the language's tests is padded and then interpreted, and is compiled for an H100.
"""

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from support import host_only
from torch_npu._triton import kernel
from torch_npu._triton.gpu import compiler, padding
from torch_npu._triton.host.interpreter import Interpreter

from . import test_language as language

pytestmark = host_only
CASES = {
    "arithmetic": lambda: language.test_arithmetic_is_that_of_the_dtype(torch.bfloat16),
    "libdevice": lambda: language.test_libdevice(torch.bfloat16),
    "reductions": lambda: language.test_reductions_and_scans.hypothesis.inner_test(3, 21),
    "dot": lambda: language.test_dot_keeps_full_precision(torch.float16),
    "slices": language.test_slices,
    "rows": language.test_a_loop_fills_a_block_row_by_row,
    "histogram": language.test_histogram_and_gather,
    "block pointers": language.test_block_pointers,
    "control": lambda: language.test_each_program_goes_its_own_way.hypothesis.inner_test(
        list(range(1, 13))
    ),
    "atomics": lambda: language.test_atomic_operations_lose_no_update("amax", torch.float32),
    "lock": language.test_programs_can_take_a_lock,
}


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that were built for launches, which run padded."""
    built = []

    def prepare(program, types, facts, settings, _gpu):
        built.append(compiler.build(program, types, facts, settings, GPUTarget("cuda", 90, 32)))
        return Interpreter(padding.padded(program))

    def forget():
        for function in vars(language).values():
            if isinstance(function, triton.JITFunction):
                vars(function).pop("_npu_launcher", None)

    stock = kernel.Kernel.__init__
    monkeypatch.setattr(kernel.Kernel, "__init__", lambda *given: stock(*given[:-1], 0))
    monkeypatch.setattr(compiler, "compile_for_gpu", prepare)
    forget()
    yield built
    forget()


@pytest.mark.filterwarnings("error:.*is interpreted")
@pytest.mark.parametrize("name", CASES)
def test_a_padded_kernel_is_right_and_compiles(name, compiled):
    CASES[name]()
    assert compiled and all(one.asm["cubin"] for one in compiled)


def test_what_cannot_be_compiled_says_why_once(compiled):
    with pytest.warns(UserWarning, match="scatter is interpreted.* operation on int8") as caught:
        for kind in ("sum", "amax"):
            language.test_atomic_operations_lose_no_update(kind, torch.int8)
    assert len(caught) == 1 and not compiled
