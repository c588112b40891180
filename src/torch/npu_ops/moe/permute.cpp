// Token permutation by expert id, with and without expert parallelism.

#include "ops/moe/permute.h"

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::moe {
namespace {

// A result that tells its operator how many rows it has.
void with_rows(Out result, In like, Size rows) { Op::result(result, like.dtype, {rows, 0}); }

// It belongs to padded_mode, so it can only say what the result is anyway.
void check_restored(const Op& op, Sizes restore_shape, const ops::Tensor& tokens) {
  op.no_effect("restore_shape",
               !restore_shape.empty() && Shape(restore_shape).numel() != tokens.numel(),
               "without padded_mode");
}

void permute(Op& op, In tokens, In indices, Size num_out_tokens, bool padded_mode, Out rows,
             Out sorted_indices) {
  op.check_rank(tokens, 2);
  ops::moe_token_permute(op, op.dense(tokens), op.dense(indices), num_out_tokens, padded_mode, rows,
                         sorted_indices);
}

void permute_grad_v2(Op& op, In grad, In sorted_indices, Size tokens, int64_t tokens_dtype,
                     int64_t topk, bool padded_mode, Out dx) {
  op.check_dtype("the dtype of tokens", dtype_named(tokens_dtype), {grad.dtype});
  op.check(topk < 1 || sorted_indices.numel() / topk == tokens, "sorted_indices must have ", topk,
           " entries for each of ", tokens, " tokens, got ", sorted_indices.numel());
  ops::moe_token_permute_grad(op, op.dense(grad), op.dense(sorted_indices), topk, padded_mode, dx);
}

void permute_grad(Op& op, In tokens, In grad, In indices, In sorted_indices, bool padded_mode,
                  Out dx) {
  op.check_rank(tokens, 2);
  permute_grad_v2(op, grad, sorted_indices, tokens.shape[0],
                  static_cast<int64_t>(tokens->scalar_type()),
                  indices.rank() > 1 ? indices.shape[1] : Size(1), padded_mode, dx);
}

void unpermute(Op& op, In rows, In sorted_indices, In probs, bool padded_mode, Sizes restore_shape,
               Out tokens) {
  ops::moe_token_unpermute(op, op.dense(rows), op.dense(sorted_indices), op.dense(probs),
                           padded_mode, {}, tokens);
  check_restored(op, restore_shape, tokens);
}

void unpermute_grad_v2(Op& op, In grad, In sorted_indices, Size count, int64_t rows_dtype, In probs,
                       bool padded_mode, Sizes restore_shape, In rows, Out rows_grad,
                       Out probs_grad) {
  op.check_dtype("the dtype of permuted_tokens", dtype_named(rows_dtype), {grad.dtype});
  op.check(!rows.present() || (rows.rank() > 0 && rows.shape[0] == count),
           "permuted_tokens must have ", count, " rows, got shape ", rows.shape);
  check_restored(op, restore_shape, grad);
  with_rows(rows_grad, grad, count);
  ops::moe_token_unpermute_grad(op, op.dense(rows), op.dense(grad), op.dense(sorted_indices),
                                op.dense(probs), padded_mode, {}, rows_grad, probs_grad);
  if (probs_grad.present()) return;
  Op::result(probs_grad, grad.dtype, {});
  if (!op.traces()) probs_grad = grad->new_zeros({});
}

void unpermute_grad(Op& op, In rows, In grad, In sorted_indices, In probs, bool padded_mode,
                    Sizes restore_shape, Out rows_grad, Out probs_grad) {
  op.check_rank(rows, 2);
  unpermute_grad_v2(op, grad, sorted_indices, rows.shape[0],
                    static_cast<int64_t>(rows->scalar_type()), probs, padded_mode, restore_shape,
                    rows, rows_grad, probs_grad);
}

void permute_with_ep(Op& op, In tokens, In indices, In probs, Sizes range, Size num_out_tokens,
                     bool padded_mode, Out rows, Out sorted_indices, Out row_probs) {
  op.check_rank(tokens, 2);
  op.no_effect("probs", range.empty() && probs.present(), "without a range");
  op.no_effect("num_out_tokens", !range.empty() && num_out_tokens != 0, "with a range");
  ops::moe_token_permute_with_ep(op, op.dense(tokens), op.dense(indices), op.dense(probs), range,
                                 num_out_tokens, padded_mode, rows, sorted_indices, row_probs);
}

void permute_with_ep_grad(Op& op, In grad, In sorted_indices, In probs_grad, int64_t topk,
                          Sizes range, bool padded_mode, Out dx, Out dprobs) {
  op.no_effect("permuted_probs_grad", range.empty() && probs_grad.present(), "without a range");
  ops::moe_token_permute_with_ep_grad(op, op.dense(grad), op.dense(sorted_indices),
                                      op.dense(probs_grad), topk, range, padded_mode, dx, dprobs);
}

void unpermute_with_ep(Op& op, In rows, In sorted_indices, In probs, int64_t topk, Sizes range,
                       bool padded_mode, Out tokens) {
  ops::moe_token_unpermute_with_ep(op, op.dense(rows), op.dense(sorted_indices), op.dense(probs),
                                   topk, range, padded_mode, {}, tokens);
  op.no_effect("num_topk",
               topk != 1 && tokens.shape[0] != sorted_indices.numel() / max(Size(topk), 1),
               "without a range");
}

void unpermute_with_ep_grad(Op& op, In grad, In sorted_indices, In rows, In probs, int64_t topk,
                            Sizes range, bool padded_mode, Out rows_grad, Out probs_grad) {
  op.check(topk == 1 || probs.rank() != 2 || probs.shape.empty() || probs.shape[1] == topk,
           "num_topk must be the width of probs, got ", topk, " and ", probs);
  ops::moe_token_unpermute_with_ep_grad(op, op.dense(grad), op.dense(sorted_indices),
                                        op.dense(rows), op.dense(probs), padded_mode, {}, range,
                                        topk, rows_grad, probs_grad);
}

// For autograd, which needs every chip to have them, and a row count that can stay symbolic.

const Operator kPermuteBackward({
    .schema = "anynpu::_moe_token_permute_backward(Tensor permuted_tokens_grad, Tensor "
              "sorted_indices, int num_topk, bool padded_mode=False) -> Tensor",
    .examples = "full(2 * n, 8), order(2 * n), 2",
    .body = ops::moe_token_permute_grad,
    .sharding = {"token_columns"},
});

const Operator kUnpermuteBackward({
    .schema = "anynpu::_moe_token_unpermute_backward(Tensor tokens_grad, Tensor sorted_indices, "
              "Tensor? permuted_tokens, Tensor? probs, int num_topk, SymInt[]? range, SymInt rows) "
              "-> (Tensor, Tensor)",
    .examples = "full(n, 8), order(2 * n), full(5, 8), full(n, 2), 2, [1, 6], 5",
    .body =
        +[](Op& op, In grad, In sorted_indices, In rows, In probs, int64_t topk, Sizes range,
            Size count, Out rows_grad, Out probs_grad) {
          with_rows(rows_grad, grad, count);
          if (!range.empty())
            return unpermute_with_ep_grad(op, grad, sorted_indices, rows, probs, topk, range, false,
                                          rows_grad, probs_grad);
          ops::moe_token_unpermute_grad(op, op.dense(rows), op.dense(grad),
                                        op.dense(sorted_indices), op.dense(probs), false, {},
                                        rows_grad, probs_grad);
        },
    .sharding = {"token_columns", 1},
});

int64_t saved_topk(const Saved& s) {
  const std::vector<c10::SymInt> shape = s.shape("indices");
  return shape.size() > 1 ? shape[1].guard_int(__FILE__, __LINE__) : 1;
}

// Without probs the gradient does not depend on the rows, which can then be freed.
constexpr Gradient kUnpermuteGradient{
    .inputs = "permuted_tokens probs",
    .saves = "sorted_indices probs permuted_tokens.shape permuted_tokens?probs",
    .formula = [](const Saved& s) {
      const c10::IValue topk = s.given("range") ? s["num_topk"] : 1;
      return kUnpermuteBackward({s.grad(), s["sorted_indices"], s.tensor("permuted_tokens"),
                                 s["probs"], topk, s["range"], s.shape("permuted_tokens")[0]});
    }};

}  // namespace

const Operator kPermute({
    .schema = "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool "
              "padded_mode=False) -> (Tensor, Tensor)",
    .summary = "Sorts slots by expert, stably, and copies each token to its rows. Returns them and "
               "`sorted_indices`.",
    .examples = "full(n, 8), data(ints(4, n, 2))\nhalf(n, 8), data(ints(4, n, 2).long()), -2",
    .body = permute,
    .gradient = {.inputs = "tokens",
                 .saves = "indices.shape 1",
                 .formula =
                     [](const Saved& s) {
                       return kPermuteBackward({s.grad(), s.result(1), saved_topk(s)});
                     }},
    .sharding = {"token_columns"},
    .base_formats = kAllFamilies,
});

const Operator kPermuteGrad({
    .schema = "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor "
              "indices, Tensor sorted_indices, bool padded_mode=False) -> Tensor",
    .summary = "The gradient of `tokens`. Only the shapes of `tokens` and `indices` count.",
    .examples = "full(n, 8), full(2 * n, 8), full(n, 2), order(2 * n)",
    .body = permute_grad,
    .sharding = {"token_columns"},
    .base_formats = kAllFamilies,
});

const Operator kPermuteGradV2({
    .schema =
        "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, int "
        "tokens_size_0, ScalarType tokens_dtype, int num_topK, bool padded_mode=False) -> Tensor",
    .summary = "The gradient of `tokens`.",
    .examples = "full(2 * n, 8), order(2 * n), n, torch.float32, 2",
    .body = permute_grad_v2,
    .sharding = {"token_columns"},
    .base_formats = kAllFamilies,
});

constexpr const char* kUnpermuteArguments =
    "(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, "
    "int[]? restore_shape=None) -> ";

const Operator kUnpermute({
    .schema = {"npu_moe_token_unpermute", kUnpermuteArguments, "Tensor"},
    .summary = "Sums each token's rows, weighted by `probs`. Without them `topk` is 1.",
    .examples = "full(2 * n, 8), order(2 * n), full(n, 2)\nhalf(n + 1, 8), order(2 * n)",
    .body = unpermute,
    .gradient = kUnpermuteGradient,
    .sharding = {"token_columns"},
    .base_formats = kAllFamilies,
});

const Operator kUnpermuteAndKeep({
    .schema = {"_npu_moe_token_unpermute", kUnpermuteArguments,
               "(Tensor unpermuted_tokens, Tensor permuted_tokens_for_backward)"},
    .summary = "`npu_moe_token_unpermute`, and with `probs` the rows again.",
    .examples = "full(2 * n, 8), order(2 * n), full(n, 2)",
    .body =
        +[](Op& op, Out tokens, Out rows) {
          const Arguments& given = op.arguments();
          tokens =
              kUnpermute.by_name([&](std::string_view name) { return given[name]; })[0].toTensor();
          if (given.given("probs")) rows = given.tensor("permuted_tokens").alias();
        },
    .form = Form::kComposite,
    .base_formats = kAllFamilies,
});

const Operator kUnpermuteGrad({
    .schema = "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, "
              "Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, int[]? "
              "restore_shape=None) -> (Tensor, Tensor)",
    .summary =
        "The gradients of `permuted_tokens` and `probs`. Without `probs` the second is a 0-d zero.",
    .examples = "full(2 * n, 8), full(n, 8), order(2 * n), full(n, 2)",
    .body = unpermute_grad,
    .sharding = {"token_columns", 1},
    .base_formats = kAllFamilies,
});

const Operator kUnpermuteGradV2({
    .schema = "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor "
              "sorted_indices, int permuted_tokens_size_0, ScalarType permuted_tokens_dtype, "
              "Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None, Tensor? "
              "permuted_tokens=None) -> (Tensor, Tensor)",
    .summary = "`npu_moe_token_unpermute_grad`, which needs `permuted_tokens` only with `probs`.",
    .examples = "full(2 * n, 8), order(2 * n), n + 1, torch.float32\nfull(n, 8), order(2 * n), 2 * "
                "n, torch.float32, full(n, 2), permuted_tokens=full(2 * n, 8)",
    .body = unpermute_grad_v2,
    .sharding = {"token_columns", 1},
    .base_formats = kAllFamilies,
});

const Operator kPermuteWithEpGrad({
    .schema = "anynpu::moe_token_permute_with_ep_grad(Tensor permuted_tokens_grad, Tensor "
              "sorted_indices, Tensor? permuted_probs_grad=None, int num_topk=1, SymInt[]? "
              "range=None, bool padded_mode=False) -> (Tensor, Tensor)",
    .summary = "The gradients of `tokens` and `probs`, from those of this rank's rows.",
    .examples = "full(5, 8), order(2 * n), full(5), 2, [1, 6]",
    .body = permute_with_ep_grad,
    .chips = kFromA2,
    .sharding = {"token_columns"},
});

const Operator kPermuteWithEp({
    .schema = "anynpu::moe_token_permute_with_ep(Tensor tokens, Tensor indices, Tensor? "
              "probs=None, SymInt[]? range=None, SymInt? num_out_tokens=None, bool "
              "padded_mode=False) -> (Tensor, Tensor, Tensor)",
    .summary =
        "The rows `range` of the sorted order, all `sorted_indices`, and those rows' `probs`.",
    .examples =
        "full(n, 8), data(ints(4, n, 2)), full(n, 2), [1, 6]\nfull(n, 8), data(ints(4, n, 2))",
    .body = permute_with_ep,
    .chips = kFromA2,
    .gradient = {.inputs = "tokens probs",
                 .results = "0 2",
                 .saves = "indices.shape 0.shape 1",
                 .formula =
                     [](const Saved& s) {
                       const Tensor rows = s.grad(0).defined()
                                               ? s.grad(0)
                                               : s.grad(1).new_zeros_symint(s.result_shape(0));
                       Tensors grads = kPermuteWithEpGrad(
                           {rows, s.result(1), s.grad(1), saved_topk(s), s["range"]});
                       if (grads[1].defined()) grads[1] = grads[1].view_symint(s.shape("indices"));
                       return grads;
                     }},
    .sharding = {"token_columns"},
});

const Operator kUnpermuteWithEp({
    .schema = "anynpu::moe_token_unpermute_with_ep(Tensor permuted_tokens, Tensor sorted_indices, "
              "Tensor? probs=None, int num_topk=1, SymInt[]? range=None, bool padded_mode=False) "
              "-> Tensor",
    .summary =
        "This rank's part of each token's weighted sum. `probs` is the whole `[tokens, num_topk]`.",
    .examples = "full(5, 8), order(2 * n), full(n, 2), 2, [1, 6]",
    .body = unpermute_with_ep,
    .chips = kFromA2,
    .gradient = kUnpermuteGradient,
    .sharding = {"token_columns"},
});

const Operator kUnpermuteWithEpGrad({
    .schema = "anynpu::moe_token_unpermute_with_ep_grad(Tensor tokens_grad, Tensor sorted_indices, "
              "Tensor? permuted_tokens=None, Tensor? probs=None, int num_topk=1, SymInt[]? "
              "range=None, bool padded_mode=False) -> (Tensor, Tensor)",
    .summary = "The gradients of this rank's rows and of `probs`, which needs `permuted_tokens`.",
    .examples = "full(n, 8), order(2 * n), num_topk=2, range=[-5, 500]\nfull(n, 8), order(2 * n), "
                "full(5, 8), full(n, 2), 2, [1, 6]",
    .body = unpermute_with_ep_grad,
    .chips = kFromA2,
    .sharding = {"token_columns", 1},
});

}  // namespace anynpu::backend::moe
