"""Runs `@triton.jit` kernels, in triton-ascend's dialect, on npu tensors.

`front` turns a kernel into a `Program`, with stock Triton's own type rules. `host` interprets that,
and `gpu` hands it to Triton's CUDA compiler. `language` has the names that the dialect adds.
Nothing here is imported before a program imports Triton.
"""

# Its import loads these modules, so it must not start in the middle of one.
import triton  # noqa: F401
