#pragma once

#include <array>

#include "runtime/rules.h"

// Where Ascend differs from PyTorch. docs/chip-rules.md is made from this table.
namespace anynpu::rules {

inline constexpr Rule kFloat64Cast{
    "float64-cast", kAllFamilies, RuleBasis::kKnown,
    "A cast that changes only the dtype to float64, such as `.double()`, gives float32.",
    "Compute in float32, or move the tensor to the CPU first."};

inline constexpr Rule kMaxRank{
    "max-rank", kAllFamilies, RuleBasis::kKnown,
    "Kernels, copies included, refuse a tensor of more than 8 dimensions. Views are fine.",
    "Merge or squeeze dimensions before the call."};

inline constexpr Rule kUseAfterFork{
    "use-after-fork", kAllFamilies, RuleBasis::kKnown,
    "A forked child cannot use the device once its parent has.",
    "To use NPU with multiprocessing, you must use the 'spawn' start method."};

inline constexpr Rule kMoeEmptyTensor{
    "moe-empty-tensor", kAllFamilies, RuleBasis::kManual,
    "Most MoE operators do not take a tensor without elements, as on a rank that got no tokens.",
    "Skip the call when there are no rows."};

inline constexpr Rule kMoeWeightDtype{
    "moe-weight-dtype", kAllFamilies, RuleBasis::kManual,
    "The routing-map and finalize operators take weights in the tokens' dtype, or float32 weights "
    "with bfloat16 tokens.",
    "Cast the weights to the tokens' dtype."};

inline constexpr Rule kJitComplex{
    "jit-complex", kAllFamilies, RuleBasis::kKnown,
    "Complex tensors cannot be created while operators are compiled just in time.",
    "Call torch.npu.set_compile_mode(jit_compile=False)."};

inline constexpr Rule kInternalFormatWrite{
    "internal-format-write", k950, RuleBasis::kKnown,
    "A tensor in an internal format cannot be copied into, nor its non-contiguous views cast.",
    "Work in the ND format, and call npu_format_cast last."};

// clang-format off
inline constexpr std::array kAll{
    &kFloat64Cast,
    &kMaxRank,
    &kUseAfterFork,
    &kJitComplex,
    &kInternalFormatWrite,
    &kMoeEmptyTensor,
    &kMoeWeightDtype,
};
// clang-format on

}  // namespace anynpu::rules
