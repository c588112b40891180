#pragma once

#include <array>

#include "runtime/rules.h"

// Where Ascend differs from PyTorch. docs/chip-rules.md is made from this table.
namespace anynpu::rules {

inline constexpr Rule kFloat64Cast{
    "float64-cast", kAllFamilies, RuleBasis::kKnown,
    "A cast that changes only the dtype to float64, such as `.double()`, gives float32.",
    "Compute in float32, or move the tensor to the CPU first."};

inline constexpr Rule kFloat64Matmul{"float64-matmul", kAllFamilies, RuleBasis::kKnown,
                                     "Matrix products refuse float64.",
                                     "Compute in float32, or move the tensors to the CPU first."};

inline constexpr Rule kOperatorDtype{
    "operator-dtype", kAllFamilies, RuleBasis::kKnown,
    "A standard operator refuses a dtype that its kernel lacks. [The table](operator-limits.md) "
    "lists them for each chip.",
    "Cast to a dtype of the list, or move the tensors to the CPU first."};

inline constexpr Rule kCastDtype{
    "cast-dtype", kAllFamilies, RuleBasis::kKnown,
    "Chips before the 950 cannot cast to or from float8, nor the 910A to or from bfloat16.",
    "Cast on the CPU, and move the result."};

inline constexpr Rule kUnlistedCall{
    "unlisted-call", kAllFamilies, RuleBasis::kManual,
    "Upstream does not list this dtype or rank for a standard operator, or another chip refuses "
    "it. Some such calls work. [The table](operator-limits.md) has them all.",
    "Use what is listed, or settle it on a chip with `anynpu record`."};

inline constexpr Rule kBFloat16{"bfloat16", k910A | k310P, RuleBasis::kKnown,
                                "Kernels refuse bfloat16. It can be stored and copied.",
                                "Use float16 unless torch.npu.is_bf16_supported()."};

inline constexpr Rule kFloat8{"float8", kBeforeA2 | kA2 | kA3, RuleBasis::kManual,
                              "float8 can be stored and copied, but not computed on.",
                              "Cast to float16 or bfloat16 on the CPU first."};

inline constexpr Rule kChannelsLast{
    "channels-last", kAllFamilies, RuleBasis::kKnown,
    "`torch.empty`, `.to` and `.contiguous` refuse the memory format channels_last.",
    "Leave memory_format out: the chip chooses its own layout."};

inline constexpr Rule kMissingOperator{"missing-operator", kAllFamilies, RuleBasis::kKnown,
                                       "A chip refuses an operator that it lacks. [The "
                                       "reference](operators.md) lists each one's chips.",
                                       "Build it from operators that the chip has."};

inline constexpr Rule kIgnoredArgument{
    "ignored-argument", kAllFamilies, RuleBasis::kKnown,
    "Ascend silently ignores an argument that the call's other arguments leave no use for, such as "
    "`sparse_mode` without a mask. Here it raises.",
    "Leave it out, or call the form that uses it."};

inline constexpr Rule kResultGradient{
    "result-gradient", kAllFamilies, RuleBasis::kKnown,
    "Ascend silently drops the gradient of a side result, such as `rstd`, `log_prob` or "
    "`softmax_max`. Here a backward pass through one raises.",
    "Detach that result, or compute it with PyTorch's operators."};

inline constexpr Rule kCompressedMask{
    "compressed-mask", kAllFamilies, RuleBasis::kKnown,
    "With `sparse_mode` 2, 3 or 4, attention takes its mask for the upper triangle, whatever it "
    "holds. Here any other mask raises.",
    "Pass torch.ones(2048, 2048).triu(1).bool(), or the full mask with sparse_mode 0 or 1."};

inline constexpr Rule kCpuFallback{
    "cpu-fallback", kAllFamilies, RuleBasis::kManual,
    "An operator without a kernel runs on the CPU, which waits for the stream and copies both "
    "ways. [The table](operator-limits.md#operators-that-run-on-the-cpu) lists them.",
    "Keep it out of hot loops, or build it from other operators."};

inline constexpr Rule kDeviceMemory{
    "device-memory", kAllFamilies, RuleBasis::kKnown,
    "A device has no more memory than the chip, however much this machine has.",
    "Use a smaller batch, checkpoint activations, or shard the model."};

inline constexpr Rule kMaxRank{
    "max-rank", kAllFamilies, RuleBasis::kKnown,
    "Kernels, copies included, refuse a tensor of more than 8 dimensions. Views are fine.",
    "Merge or squeeze dimensions before the call."};

inline constexpr Rule kOperatorRank{
    "operator-rank", kAllFamilies, RuleBasis::kManual,
    "`matmul` takes at most 6 dimensions, `kron` 4, and `where` and the first input of `isin` 7.",
    "Merge or squeeze dimensions before the call."};

inline constexpr Rule kPoolDilation{"pool-dilation", kAllFamilies, RuleBasis::kManual,
                                    "`max_pool1d` and `max_pool2d` take only a dilation of 1.",
                                    "Take the maximum of torch.nn.functional.unfold's windows."};

inline constexpr Rule kSparseOperator{
    "sparse-operator", kAllFamilies, RuleBasis::kKnown,
    "Sparse COO tensors lack most operators that need a kernel of their own, such as matrix "
    "products, `softmax` and `index_select`. These do not fall back to the CPU.",
    "Call to_dense() first, or move the tensor to the CPU."};

inline constexpr Rule kContiguousResults{
    "contiguous-results", kAllFamilies, RuleBasis::kKnown,
    "A result is contiguous, whatever the strides of the inputs. Only copies, such as `clone`, "
    "`to` and `empty_like`, keep them.",
    "Call reshape() in place of view() on a permuted result."};

inline constexpr Rule kGeluTanh{"gelu-tanh", kBeforeA2 | kA2 | kA3, RuleBasis::kKnown,
                                "`gelu` uses the tanh approximation, whatever `approximate` says.",
                                "Set TORCH_NPU_USE_COMPATIBLE_IMPL=1, or call torch_npu.npu_gelu."};

inline constexpr Rule kPoolingIndices{
    "pooling-indices", kAllFamilies, RuleBasis::kKnown,
    "The indices of `max_pool1d` and `max_pool2d` are an opaque int8 mask, or int32 in compatible "
    "mode. Those of 3-D max pooling are int32.",
    "Set TORCH_NPU_USE_COMPATIBLE_IMPL=1, and cast the indices with long()."};

inline constexpr Rule kDropoutMask{"dropout-mask", kAllFamilies, RuleBasis::kKnown,
                                   "The mask of `native_dropout` is flat, with a bit an element.",
                                   "Draw a mask with bernoulli_(), and multiply by it."};

inline constexpr Rule kSaturation{
    "saturation", kBeforeA2 | kA2 | kA3, RuleBasis::kKnown,
    "Arithmetic gives the largest finite value for an overflow, and 0 for NaN. On A2 and A3 it "
    "does so only under `INF_NAN_MODE_FORCE_DISABLE=1`.",
    "Ask torch.npu.get_npu_overflow_flag(), not isinf() or isnan()."};

inline constexpr Rule kUseAfterFork{
    "use-after-fork", kAllFamilies, RuleBasis::kKnown,
    "A forked child cannot use the device once its parent has.",
    "To use NPU with multiprocessing, you must use the 'spawn' start method."};

inline constexpr Rule kRotaryShape{
    "rotary-shape", kAllFamilies, RuleBasis::kManual,
    "Rotary embeddings take a head size below 896, and cos and sin of one shape with the rank of "
    "x, in one of [a few layouts](fused-ops.md#limits).",
    "Give cos and sin every axis of x, with size 1 where they are shared."};

inline constexpr Rule kRotaryLayout{
    "rotary-layout", kA2 | kA3, RuleBasis::kKnown,
    "In the mode half, `npu_rotary_mul` refuses the layout BNSD if B * N exceeds 8 * S. "
    "`npu_apply_rotary_pos_emb` does not broadcast along S, nor does `_npu_rotary_embedding` "
    "rotate part of a head.",
    "Use the layout BSND, with angles for each token and for the whole head."};

inline constexpr Rule kRotaryJit{
    "rotary-jit", kAllFamilies, RuleBasis::kKnown,
    "Before A2, and with `jit_compile=True`, `npu_rotary_mul` has only the mode half, and its "
    "gradient takes only 4-D tensors.",
    "Reorder the values into halves, and give x, cos and sin four axes."};

inline constexpr Rule kRotaryPosEmbForm{
    "rotary-pos-emb-form", k310P | kA2 | kA3, RuleBasis::kManual,
    "`npu_apply_rotary_pos_emb` takes the layouts BSND and TND, the mode half, a head size of 64 "
    "or 128, angles for each item of the batch, and no empty tensor.",
    "Use npu_rotary_mul."};

inline constexpr Rule kFusedForm{
    "fused-form", kAllFamilies, RuleBasis::kManual,
    "Each of Ascend's smaller operators, such as a norm or a rotation, takes only the [dtypes, "
    "sizes and "
    "modes](fused-ops.md#limits) that its manual lists.",
    "Cast or pad the arguments, skip an empty call, or use PyTorch's operators."};

inline constexpr Rule kUnlistedChip{
    "unlisted-chip", kBeforeA2, RuleBasis::kManual,
    "The manuals of [several operators](fused-ops.md#limits) list no chip before A2.",
    "Build it from PyTorch's operators."};

inline constexpr Rule kOperatorFormat{
    "operator-format", kAllFamilies, RuleBasis::kKnown,
    "Most of Ascend's own operators refuse a tensor in an internal format, such as FRACTAL_NZ.",
    "Call npu_format_cast(tensor, 2) first."};

inline constexpr Rule kRotateMatrixGrad{
    "rotate-matrix-grad", kAllFamilies, RuleBasis::kKnown,
    "The gradient of `npu_rotary_mul` follows `rotary_mode`, even if a `rotate` matrix is given. "
    "Here the backward pass raises if the two differ.",
    "Pass the rotary_mode that the matrix stands for."};

inline constexpr Rule kLatentAttentionShape{"latent-attention-shape", kAllFamilies,
                                            RuleBasis::kManual,
                                            "`npu_interleave_rope` and `npu_kv_rmsnorm_rope_cache` "
                                            "rotate 64 values, and the latter normalises 512.",
                                            "Use npu_rms_norm and npu_rotary_mul."};

inline constexpr Rule kDynamicQuantForm{
    "dynamic-quant-form", kA2 | kA3, RuleBasis::kManual,
    "`npu_dynamic_quant` takes float16 or bfloat16 input, and only the `quant_mode` pertoken.",
    "Cast the input, and bring the values that share a scale to the last axis."};

inline constexpr Rule kQuantDtype{
    "quant-dtype", kBeforeA2 | kA2 | kA3, RuleBasis::kManual,
    "Quantisers and quantised products take float8, float4 and HiFloat8 only on the 950.",
    "Quantise to int8 or int4."};

inline constexpr Rule kQuantForm{
    "quant-form", kAllFamilies, RuleBasis::kManual,
    "Each quantiser and quantised product takes only the [dtypes, sizes and "
    "modes](matmul-and-quantisation.md#limits) that its manual lists.",
    "Cast, pad or split the arguments."};

inline constexpr Rule kQuantizeAxis{
    "quantize-axis", kAllFamilies, RuleBasis::kManual,
    "With `div_mode=False`, `npu_quantize` takes `axis=1`, its default, for the last axis. That "
    "warns where the scales would fit either axis.",
    "Pass axis=-1 or -2."};

inline constexpr Rule kScaleLayout{
    "scale-layout", kAllFamilies, RuleBasis::kKnown,
    "In `npu_quant_matmul`, a matrix and its scales for blocks are both transposed views, or "
    "neither is.",
    "Transpose both after quantising, and do not make one contiguous."};

inline constexpr Rule kWeightFormat{
    "weight-format", kAllFamilies, RuleBasis::kKnown,
    "`npu_quant_matmul` takes its weight in a base format or FRACTAL_NZ, "
    "`npu_dual_level_quant_matmul` and `npu_quant_matmul_reduce_sum` only in FRACTAL_NZ, and "
    "`npu_convert_weight_to_int4pack` only "
    "if it is contiguous.",
    "Call weight.contiguous() or npu_format_cast(weight, 29)."};

inline constexpr Rule kNzVector{
    "nz-vector", k310P | kA2 | kA3, RuleBasis::kKnown,
    "Matrix products refuse a FRACTAL_NZ weight that has one row or one column.",
    "Leave that weight in the ND format."};

inline constexpr Rule kMoeEmptyTensor{
    "moe-empty-tensor", kAllFamilies, RuleBasis::kManual,
    "Most MoE operators do not take a tensor without elements, as on a rank that got no tokens.",
    "Skip the call when there are no rows."};

inline constexpr Rule kMoeWeightDtype{
    "moe-weight-dtype", kAllFamilies, RuleBasis::kManual,
    "The routing-map and finalize operators take weights in the tokens' dtype, or float32 weights "
    "with bfloat16 tokens.",
    "Cast the weights to the tokens' dtype."};

inline constexpr Rule kMatmulSize{
    "matmul-size", kAllFamilies, RuleBasis::kManual,
    "Grouped and quantised matrix products take inner axes below 65,536, at most 1,024 groups (256 "
    "experts in `npu_ffn`), and at most 128 tensors in a list.",
    "Split the product into several calls."};

inline constexpr Rule kMatmulBiasDtype{
    "matmul-bias-dtype", kAllFamilies, RuleBasis::kManual,
    "Grouped and weight-quantised matrix products and `npu_ffn` take a float16 bias with float16 "
    "inputs, and a float32 one with bfloat16 or float32 inputs.",
    "Cast the bias."};

inline constexpr Rule kGroupedMatmulForm{
    "grouped-matmul-form", kA2 | kA3, RuleBasis::kManual,
    "`npu_grouped_matmul` takes `x` as a transposed view with `group_type` 2 and only then, and "
    "gives a single result when `group_list` is a tensor.",
    "Pass x.contiguous() for groups of rows or x.T for groups along K, and split_item 2 or 3."};

inline constexpr Rule kMaskedSoftmaxShape{
    "masked-softmax-shape", kAllFamilies, RuleBasis::kManual,
    "`npu_scaled_masked_softmax` takes last two axes that are multiples of 32 up to 4,096, and no "
    "`fixed_triu_mask`.",
    "Pad the scores, and pass the mask itself."};

inline constexpr Rule kCrossEntropyForm{
    "cross-entropy-form", kAllFamilies, RuleBasis::kManual,
    "`npu_cross_entropy_loss` takes 1 to 200,000 rows and an `ignore_index` below the number of "
    "classes. It has no gradient with label smoothing, nor one of a mean with `weight` or "
    "`ignore_index`.",
    "Use torch.nn.functional.cross_entropy."};

inline constexpr Rule kTopKSize{"top-k-size", kAllFamilies, RuleBasis::kManual,
                                "`npu_top_k_top_p` takes k up to 1,024.",
                                "Pass k=None to keep every token."};

inline constexpr Rule kAttentionMaskShape{
    "attention-mask-shape", kAllFamilies, RuleBasis::kKnown,
    "`npu_fusion_attention` does not broadcast its mask over the queries, as `[B, 1, 1, S]` would "
    "need, nor a mask for each head over the batch.",
    "Expand the mask to `[B, 1, Sq, Skv]`."};

inline constexpr Rule kAttentionSize{
    "attention-size", kAllFamilies, RuleBasis::kManual,
    "`npu_fusion_attention` takes at most 256 heads of size 768, 1,048,576 tokens and 2,048 packed "
    "sequences, and values whose heads are no larger than the keys'. `npu_attention_update` takes "
    "up to 16 parts, with a head size that is a multiple of 8 up to 512.",
    "Split the heads or the sequences over several calls."};

inline constexpr Rule kAttentionOldChip{
    "attention-old-chip", kBeforeA2, RuleBasis::kManual,
    "Before A2, the only fused attention outside ATB is the 310P's `npu_prompt_flash_attention` "
    "and "
    "`npu_incre_flash_attention`, for up to 65,535 tokens, without a bias or an int8 output. The "
    "first also takes no lengths, windows, `sparse_mode` or grouped queries.",
    "Use scaled_dot_product_attention."};

inline constexpr Rule kPackedAttentionLengths{
    "packed-attention-lengths", kA2 | kA3, RuleBasis::kKnown,
    "In the packed layouts of `npu_fused_infer_attention_score`, the last cumulative length must "
    "equal the tensor's tokens, padding included.",
    "Slice the padding off, or make it one more sequence."};

inline constexpr Rule kPackedAttentionHeads{
    "packed-attention-heads", kA2 | kA3, RuleBasis::kManual,
    "Without rope parts, the packed layouts of `npu_fused_infer_attention_score` take heads of "
    "size "
    "64, 128 or 192, the last also with values of 128, and of size 256 from a cache with blocks of "
    "128 tokens. Other sizes fail on some CANN releases, and those above 256 on all.",
    "Pad the heads with zeros, or use npu_fusion_attention."};

inline constexpr Rule kInferenceAttentionSize{
    "inference-attention-size", kBeforeA2 | kA2 | kA3, RuleBasis::kManual,
    "Inference attention takes at most 256 heads of size 512, 64 for each key head, and 65,536 "
    "sequences (4,096 packed). It decodes from at most 262,144 keys. For prefill, a head is a "
    "multiple of 8 values, or of 32 in int8.",
    "Split the call, or pad the heads with zeros."};

inline constexpr Rule kInferenceAttentionForm{
    "inference-attention-form", kA2 | kA3, RuleBasis::kManual,
    "Inference attention takes one mask for all heads, a bias only with padded sequences, and "
    "bfloat16 sinks only with packed ones. [Its page](attention.md#limits) has the details.",
    "Use npu_fusion_attention, or another layout."};

inline constexpr Rule kPagedAttentionForm{
    "paged-attention-form", kA2 | kA3, RuleBasis::kManual,
    "A paged cache has blocks of a multiple of 16 tokens (32 in int8, 128 for padded prefill) up "
    "to "
    "512, or 1,024 with packed sequences or rope parts. A mask or a bias covers every column of "
    "the block table. [Attention's page](attention.md#limits) has the details.",
    "Use blocks of 128 tokens, in a cache of shape [blocks, 128, Nkv * D]."};

inline constexpr Rule kLatentAttentionForm{
    "latent-attention-form", kA2 | kA3, RuleBasis::kManual,
    "With rope parts, which have 64 values, attention takes heads of size 128, or of 512 with one "
    "key head, a power of two up to 128 query heads, and up to 16 queries in a sequence.",
    "Pad the query's heads, or join the rope parts to the query and the key."};

inline constexpr Rule kAttentionQuantForm{
    "attention-quant-form", kA2 | kA3, RuleBasis::kManual,
    "Attention reads an int8 cache for up to 16 queries in a padded layout, with scales in the "
    "query's dtype, or in float32 for each token. [Its page](attention.md#limits) has the details.",
    "Dequantise the cache, or quantise the output, in a step of its own."};

inline constexpr Rule kAtbAttentionForm{
    "atb-attention-form", kAllFamilies, RuleBasis::kManual,
    "`npu_ring_mla` takes heads of 128 + 64 values, a mask of 512 x 512, and sequences with at "
    "least one query and either no keys or as many. The 310P's compressed masks are 2048 x 2048.",
    "Use npu_fused_infer_attention_score."};

inline constexpr Rule kMlaPrologForm{
    "mla-prolog-form", kAllFamilies, RuleBasis::kManual,
    "The MLA prologues take about DeepSeek's sizes, and their 2-D weights in the format "
    "`FRACTAL_NZ`. [Their page](latent-attention.md#limits) has the details.",
    "Call npu_format_cast(weight, 29), or use separate products and npu_kv_rmsnorm_rope_cache."};

inline constexpr Rule kSparseAttentionForm{
    "sparse-attention-form", kAllFamilies, RuleBasis::kManual,
    "The lightning indexers and sparse attention take about DeepSeek's sizes, and block-sparse "
    "attention heads of size 64 or 128. [Their page](latent-attention.md#limits) has the details.",
    "Pad the heads with zeros, or use dense attention with a mask."};

inline constexpr Rule kAttentionBiasGradient{
    "attention-bias-gradient", kAllFamilies, RuleBasis::kManual,
    "`npu_fusion_attention` has no usable gradient for `pse`.",
    "Detach `pse`, or train it through plain attention."};

inline constexpr Rule kJitComplex{
    "jit-complex", kAllFamilies, RuleBasis::kKnown,
    "Complex tensors cannot be created while operators are compiled just in time.",
    "Call torch.npu.set_compile_mode(jit_compile=False)."};

inline constexpr Rule kInternalFormatWrite{
    "internal-format-write", k950, RuleBasis::kKnown,
    "A tensor in an internal format cannot be copied into, nor its non-contiguous views cast.",
    "Work in the ND format, and call npu_format_cast last."};

inline constexpr Rule kHcclReduceDtype{
    "hccl-reduce-dtype", kAllFamilies, RuleBasis::kKnown,
    "HCCL reduces int8, int16, int32, int64, float16, float32 and bfloat16. `all_reduce` and "
    "`reduce` also take bool and uint8.",
    "Cast the tensor before the collective."};

inline constexpr Rule kHcclWideDtype{"hccl-wide-dtype", kBeforeA2 | kA2 | kA3, RuleBasis::kKnown,
                                     "HCCL does not reduce float64 or uint64.",
                                     "Reduce in float32 or int64."};

inline constexpr Rule kHcclBitwiseOp{"hccl-bitwise-op", kAllFamilies, RuleBasis::kKnown,
                                     "HCCL has no `BAND`, `BOR` or `BXOR`.",
                                     "Use MIN or MAX on flags, or gather and combine."};

inline constexpr Rule kHcclContiguous{
    "hccl-contiguous", kAllFamilies, RuleBasis::kKnown,
    "Collectives, `send` and `recv` refuse a tensor that is not contiguous, or move the wrong "
    "bytes. Tensors in a list for the ranks need only be dense, except in `all_to_all`.",
    "Pass tensor.contiguous(), and copy the result back."};

inline constexpr Rule kHcclDtype{
    "hccl-dtype", kAllFamilies, RuleBasis::kKnown,
    "HCCL carries no complex tensors, and no float8 but `float8_e4m3fn` and `float8_e5m2`.",
    "Pass torch.view_as_real(tensor), or tensor.view(torch.uint8)."};

inline constexpr Rule kHcclScatterSize{"hccl-scatter-size", kAllFamilies, RuleBasis::kKnown,
                                       "`scatter` takes tensors of one shape.",
                                       "Pad them, or use all_to_all_single with split sizes."};

inline constexpr Rule kHcclBufferSize{
    "hccl-buffer-size", kA3, RuleBasis::kKnown,
    "MoE dispatch and combine need room for every token that could arrive, in a buffer of "
    "`HCCL_BUFFSIZE` MB: by default 200.",
    "Raise HCCL_BUFFSIZE or the group's hccl_buffer_size, or dispatch fewer tokens at once."};

inline constexpr Rule kMoeDispatchForm{
    "moe-dispatch-form", kA2 | kA3, RuleBasis::kManual,
    "MoE dispatch and combine take 1 to 256 tokens (A3: 512), 16 experts for each, and a hidden "
    "size that is a multiple of 32 up to 7,168 (A3: from 1,024 to 8,192). A2 has no shared or "
    "constant experts, and its buffer of `HCCL_BUFFSIZE` MB must hold twice what could arrive.",
    "Route larger batches with all_to_all_single."};

inline constexpr Rule kHcclFormatOffset{
    "hccl-format-offset", kAllFamilies, RuleBasis::kKnown,
    "Collectives refuse a view with a storage offset into a tensor of an internal format.",
    "Clone the view, or cast the tensor to the ND format."};

inline constexpr Rule kHcclMatmulForm{
    "hccl-matmul-form", kAllFamilies, RuleBasis::kManual,
    "`npu_all_gather_base_mm` and `npu_mm_reduce_scatter_base` take an inner axis from 256 to "
    "65,534, and 2, 4 or 8 ranks (up to 32 after A2). `npu_alltoallv_gmm` and `npu_gmm_alltoallv` "
    "take up to 32 experts on a rank, 256 in all, and axes below 65,536.",
    "Call torch.mm and the collective separately."};

inline constexpr Rule kHcclMessageOrder{
    "hccl-message-order", kAllFamilies, RuleBasis::kKnown,
    "Messages between two ranks match by their order alone. A receive silently takes one of "
    "another tag or dtype.",
    "Receive messages in the order and with the dtype in which they were sent."};

inline constexpr Rule kGraphHostState{
    "graph-host-state", kAllFamilies, RuleBasis::kKnown,
    "A replay does not repeat what the host did during the capture, such as counting an "
    "optimizer's steps, making its state or drawing random numbers on the CPU.",
    "Keep such state on the device, as `capturable=True` does, and run one step before capturing."};

inline constexpr Rule kGraphStaleInput{
    "graph-stale-input", kAllFamilies, RuleBasis::kKnown,
    "A replay uses the addresses and host values of its capture, whatever has become of them.",
    "Keep what changes in npu tensors and update them in place, or capture again."};

inline constexpr Rule kGraphFreedMemory{
    "graph-freed-memory", kAllFamilies, RuleBasis::kKnown,
    "A graph does not keep the tensors from before its capture alive. Once one is freed, a replay "
    "reads or overwrites whatever has got its memory.",
    "Keep a reference to the tensor for as long as the graph is replayed."};

inline constexpr Rule kGraphStreams{
    "graph-streams", k310P | kA2 | kA3, RuleBasis::kKnown,
    "A device has 2,048 streams, and a graph holds one for each stream that it captured. Recent "
    "CANN releases allow more graphs.",
    "Capture fewer graphs, or reset() those that are no longer needed."};

inline constexpr Rule kTransferToNpu{
    "transfer-to-npu", kAllFamilies, RuleBasis::kKnown,
    "`transfer_to_npu` rewrites `cuda` even in a file name, and turns an int `device_id` into a "
    "string. It misses `torch.asarray`, nested and most compressed sparse factories, "
    "`.type('torch.cuda.FloatTensor')` and `'NCCL'`.",
    "Name npu and hccl yourself, give devices as torch.device, and files as pathlib.Path."};

inline constexpr Rule kGraphUpdateKey{
    "graph-update-key", kAllFamilies, RuleBasis::kKnown,
    "`NPUGraph.update` silently drops a key that reaches no operator with a handler.",
    "Use the captured operator's name for the argument, or update it through a task group."};

inline constexpr Rule kTritonGrid{
    "triton-grid", kAllFamilies, RuleBasis::kKnown,
    "A Triton kernel's grid has at most 65,535 programs.",
    "Let each program loop over several blocks, or set TRITON_ALL_BLOCKS_PARALLEL=1."};

inline constexpr Rule kTritonBounds{
    "triton-bounds", kAllFamilies, RuleBasis::kKnown,
    "A Triton kernel that reaches outside a tensor reads or overwrites other memory, or faults. "
    "Here the interpreter raises. Where that is waived, it reads zeros and writes nothing.",
    "Mask the access."};

inline constexpr Rule kTritonBuffer{
    "triton-buffer", kAllFamilies, RuleBasis::kManual,
    "A Triton kernel's blocks must fit the on-chip buffer of 192 KiB (256 KiB on the 950), or its "
    "compiler stops with `ub overflow`. Their size can only be estimated.",
    "Use smaller blocks, and loop over them."};

inline constexpr Rule kTritonUnsigned{
    "triton-unsigned", kA2 | kA3, RuleBasis::kManual,
    "Some operations of Triton kernels lack uint16, uint32 and uint64.",
    "Pass tensors of a signed type."};

// clang-format off
inline constexpr std::array kAll{
    &kFloat64Cast,
    &kFloat64Matmul,
    &kOperatorDtype,
    &kCastDtype,
    &kUnlistedCall,
    &kBFloat16,
    &kFloat8,
    &kMaxRank,
    &kOperatorRank,
    &kPoolDilation,
    &kSparseOperator,
    &kContiguousResults,
    &kGeluTanh,
    &kPoolingIndices,
    &kDropoutMask,
    &kSaturation,
    &kChannelsLast,
    &kMissingOperator,
    &kIgnoredArgument,
    &kResultGradient,
    &kCpuFallback,
    &kDeviceMemory,
    &kUseAfterFork,
    &kJitComplex,
    &kInternalFormatWrite,
    &kAttentionMaskShape,
    &kCompressedMask,
    &kAttentionSize,
    &kAttentionOldChip,
    &kPackedAttentionLengths,
    &kPackedAttentionHeads,
    &kInferenceAttentionSize,
    &kInferenceAttentionForm,
    &kPagedAttentionForm,
    &kLatentAttentionForm,
    &kAttentionQuantForm,
    &kAtbAttentionForm,
    &kMlaPrologForm,
    &kSparseAttentionForm,
    &kAttentionBiasGradient,
    &kRotaryShape,
    &kRotaryLayout,
    &kRotaryJit,
    &kRotaryPosEmbForm,
    &kFusedForm,
    &kUnlistedChip,
    &kOperatorFormat,
    &kRotateMatrixGrad,
    &kLatentAttentionShape,
    &kDynamicQuantForm,
    &kQuantDtype,
    &kQuantForm,
    &kQuantizeAxis,
    &kScaleLayout,
    &kWeightFormat,
    &kNzVector,
    &kMoeEmptyTensor,
    &kMoeWeightDtype,
    &kMatmulSize,
    &kMatmulBiasDtype,
    &kGroupedMatmulForm,
    &kMaskedSoftmaxShape,
    &kCrossEntropyForm,
    &kTopKSize,
    &kHcclReduceDtype,
    &kHcclWideDtype,
    &kHcclBitwiseOp,
    &kHcclContiguous,
    &kHcclDtype,
    &kHcclScatterSize,
    &kHcclBufferSize,
    &kMoeDispatchForm,
    &kHcclFormatOffset,
    &kHcclMatmulForm,
    &kHcclMessageOrder,
    &kGraphHostState,
    &kGraphStaleInput,
    &kGraphFreedMemory,
    &kGraphStreams,
    &kGraphUpdateKey,
    &kTritonGrid,
    &kTritonBounds,
    &kTritonBuffer,
    &kTritonUnsigned,
    &kTransferToNpu,
};
// clang-format on

}  // namespace anynpu::rules
