// Token permutation by a [tokens, experts] map.

#include "ops/moe/routing_map.h"

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::moe {
namespace {

// Some forms of a call need neither, but they must still be true.
void check_restored(const Op& op, Ints restore_shape, In map, const ops::Tensor& tokens) {
  if (map.present() && !map.shape.empty())
    op.check_tensor(map, {kBool, kInt8}, {{tokens.shape[0], map.shape[-1]}});
  op.check(restore_shape.empty() || Shape(restore_shape).numel() == tokens.numel(),
           "restore_shape must be that of the tokens, ", tokens.shape, ", got ",
           Shape(restore_shape));
}

void permute_by_map(Op& op, In tokens, In map, In probs, MaybeInt num_out_tokens, bool drop_and_pad,
                    Out rows, Out row_probs, Out sorted_indices) {
  op.check_rank(tokens, 2);
  ops::moe_token_permute_with_routing_map(op, op.dense(tokens), op.dense(map), op.dense(probs),
                                          num_out_tokens ? Size(*num_out_tokens) : tokens.shape[0],
                                          drop_and_pad, rows, row_probs, sorted_indices);
}

void unpermute_by_map(Op& op, In rows, In sorted_indices, Ints restore_shape, In probs, In map,
                      bool drop_and_pad, Out tokens, Out out_index, Out token_ids, Out row_probs) {
  ops::moe_token_unpermute_with_routing_map(op, op.dense(rows), op.dense(sorted_indices),
                                            op.dense(map), op.dense(probs), drop_and_pad,
                                            restore_shape, tokens, out_index, token_ids, row_probs);
  check_restored(op, restore_shape, map, tokens);
  for (Output* each : {&out_index, &token_ids}) Op::or_empty(*each, kInt32);
}

void unpermute_by_map_grad(Op& op, In grad, In out_index, In token_ids, In map, In rows, In probs,
                           bool drop_and_pad, Ints restore_shape, Out rows_grad, Out probs_grad) {
  op.check_rank(grad, 2);
  check_restored(op, restore_shape, map, grad);
  ops::moe_token_unpermute_with_routing_map_grad(
      op, op.dense(grad), op.dense(out_index), op.dense(token_ids), op.dense(map), op.dense(rows),
      op.dense(probs), drop_and_pad, {}, rows_grad, probs_grad);
}

constexpr const char* kMapUnpermuteArguments =
    "(Tensor permuted_tokens, Tensor sorted_indices, int[] restore_shape, *, Tensor? probs=None, "
    "Tensor? routing_map=None, bool drop_and_pad=False) -> ";

}  // namespace

const Operator kMapPermuteGrad({
    .schema = "npu_moe_token_permute_with_routing_map_grad(Tensor permuted_token_out_grad, Tensor? "
              "probs_grad, Tensor sorted_indices, Tensor routing_map, SymInt experts_num, SymInt "
              "tokens_num, bool drop_and_pad) -> (Tensor, Tensor)",
    .summary = "The gradients of `tokens` and `probs`.",
    .examples = "full(2 * n, 8), full(2 * n), order(2 * n), chosen(n, 2, 4), 4, n, False",
    .body = ops::moe_token_permute_with_routing_map_grad,
    .base_formats = kAllFamilies,
});

const Operator kMapPermute({
    .schema = "npu_moe_token_permute_with_routing_map(Tensor tokens, Tensor routing_map, *, "
              "Tensor? probs=None, int? num_out_tokens=None, bool drop_and_pad=False) -> (Tensor, "
              "Tensor, Tensor)",
    .summary = "Permutes by a `[tokens, experts]` map, dropless or padded to a capacity. Returns "
               "the rows, their `probs` and `sorted_indices`.",
    .examples = "full(n, 8), chosen(n, 2, 4), probs=full(n, 4), num_out_tokens=2 * n\nfull(n, 8), "
                "chosen(n, 2, 4), drop_and_pad=True",
    .body = permute_by_map,
    .gradient = {.inputs = "tokens probs",
                 .results = "0 1",
                 .saves = "routing_map 0.shape 2",
                 .formula =
                     [](const Saved& s) {
                       const Tensor map = s.tensor("routing_map");
                       const Tensor rows = s.grad(0).defined()
                                               ? s.grad(0)
                                               : s.grad(1).new_zeros_symint(s.result_shape(0));
                       return kMapPermuteGrad({rows, s.grad(1), s.result(2), map, map.sym_size(1),
                                               map.sym_size(0), s["drop_and_pad"]});
                     }},
    .base_formats = kAllFamilies,
});

const Operator kMapUnpermuteGrad({
    .schema = "npu_moe_token_unpermute_with_routing_map_grad(Tensor unpermuted_tokens_grad, Tensor "
              "out_index, Tensor permuted_token_id, Tensor? routing_map, Tensor? permuted_tokens, "
              "Tensor? probs, bool drop_and_pad, int[] restore_shape) -> (Tensor, Tensor)",
    .summary = "The gradients of `permuted_tokens` and `probs`.",
    .examples = "full(n, 8), order(2 * n), ints(n, 2 * n), chosen(n, 2, 4), full(2 * n, 8), "
                "full(n, 4), True, [n, 8]",
    .body = unpermute_by_map_grad,
    .base_formats = kAllFamilies,
});

const Operator kMapUnpermuteAndIndex({
    .schema = {"_npu_moe_token_unpermute_with_routing_map", kMapUnpermuteArguments,
               "(Tensor, Tensor, Tensor, Tensor)"},
    .summary = "`npu_moe_token_unpermute_with_routing_map`, and the `out_index`, token ids and "
               "weights of its rows.",
    .examples = "full(2 * n, 8), order(2 * n), [n, 8], probs=full(n, 4), routing_map=chosen(n, 2, "
                "4)\nfull(2 * n, 8), ints(n, 2 * n), [n, 8], drop_and_pad=True",
    .body = unpermute_by_map,
    .gradient = {.inputs = "permuted_tokens probs",
                 .saves = "sorted_indices 1 2 probs routing_map?probs permuted_tokens?probs",
                 .formula =
                     [](const Saved& s) {
                       const bool padded = s.given("drop_and_pad");
                       return kMapUnpermuteGrad(
                           {s.grad(), padded ? s.result(1) : s["sorted_indices"],
                            padded ? s.result(2) : s["sorted_indices"], s["routing_map"],
                            s["permuted_tokens"], s["probs"], padded, c10::IntArrayRef()});
                     }},
    .base_formats = kAllFamilies,
});

const Operator kMapUnpermute({
    .schema = {"npu_moe_token_unpermute_with_routing_map", kMapUnpermuteArguments, "Tensor"},
    .summary = "The inverse of `npu_moe_token_permute_with_routing_map`, with dense `probs`.",
    .examples =
        "full(2 * n, 8), order(2 * n), [n, 8], probs=full(n, 4), routing_map=chosen(n, 2, 4)",
    .body =
        +[](Op& op, Out tokens) {
          tokens = kMapUnpermuteAndIndex
                       .by_name([&](std::string_view name) { return op.arguments()[name]; })[0]
                       .toTensor();
        },
    .form = Form::kComposite,
});

}  // namespace anynpu::backend::moe
