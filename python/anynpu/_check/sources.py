"""Where the rules come from, beyond the operators' manual pages and the table of dtypes."""

_PYTORCH = "Ascend/pytorch, torch_npu/"
_HCCL = _PYTORCH + "csrc/distributed/ProcessGroupHCCL.cpp"
_VLLM = "github.com/vllm-project/vllm-ascend"

SOURCES: dict[str, tuple[str, ...]] = {
    "float64-cast": (_PYTORCH + "csrc/aten/common/ToKernelNpu.cpp",),
    "bfloat16": ("github.com/hiyouga/LlamaFactory/issues/4165",),
    "channels-last": (
        _PYTORCH + "csrc/aten/common/TensorFactories.cpp, TensorProperties.cpp and ToKernelNpu.cpp",
    ),
    "cpu-fallback": (
        _PYTORCH + "csrc/aten/VariableFallbackKernel.cpp",
        "github.com/Ascend/pytorch/issues/51",
    ),
    "use-after-fork": (_PYTORCH + "npu/__init__.py, _lazy_init",),
    "jit-complex": (_PYTORCH + "csrc/aten/common/TensorFactories.cpp",),
    "internal-format-write": (_PYTORCH + "csrc/aten/ops/op_api/CopyKernelOpApi.cpp",),
    "attention-mask-shape": (_VLLM + "/issues/6573",),
    "hccl-reduce-dtype": (_HCCL + ", checkSupportedDataType",),
    "hccl-wide-dtype": (_HCCL + ", checkSupportedDataType",),
    "hccl-bitwise-op": (_HCCL + ", getHcclReduceOp",),
    "hccl-contiguous": (_HCCL + ", check_npu_single_tensor and check_npu_tensors_*",),
    "hccl-format-offset": (_HCCL + ", check_npu_single_tensor and check_npu_tensors_*",),
    "hccl-dtype": (_PYTORCH + "csrc/distributed/HCCLUtils.cpp, getHcclDataType",),
    "hccl-scatter-size": (_HCCL + ", scatter",),
    "hccl-message-order": (_HCCL + ", send and recv",),
    "hccl-buffer-size": (
        _VLLM + "/pull/5287",
        "Ascend/op-plugin, the manual page of npu_moe_distribute_dispatch_v2",
    ),
    "graph-freed-memory": (_PYTORCH + "csrc/core/npu/NPUGraph.cpp",),
    "graph-streams": (_VLLM + ", docs/source/faqs.md, on error 207008",),
    "transfer-to-npu": (
        _PYTORCH + "contrib/transfer_to_npu.py",
        "github.com/vllm-project/speculators/pull/775",
    ),
}
