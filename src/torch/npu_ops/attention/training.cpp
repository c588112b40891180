// npu_fusion_attention, its gradient, and the dropout masks that they share.

#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/arange.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/dropout/dropout.h"
#include "runtime/rule_table.h"
#include "torch/device/streams.h"
#include "torch/graph/graph.h"
#include "torch/graph/random_state.h"
#include "torch/npu_ops/attention/arguments.h"
#include "torch/npu_ops/define.h"

namespace anynpu::backend::attention {
namespace {

using torch::jit::Stack;

constexpr auto kForwardNames =
    std::to_array<Rename>({{"pre_tokens", "pre_tockens"}, {"next_tokens", "next_tockens"}});
constexpr auto kBackwardNames =
    std::to_array<Rename>({kForwardNames[0], kForwardNames[1], {"scale", "scale_value"}});

at::Tensor draw_mask(TorchCall& call, int64_t count, double keep_prob, int64_t seed,
                     int64_t offset) {
  ops::Tensor mask;
  ops::dropout_gen_mask(call, count, keep_prob, seed, offset, mask);
  return call.result(mask);
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes SymInts by value.
at::Tensor dropout_gen_mask(const at::Tensor& self, c10::SymIntArrayRef size, double p,
                            c10::SymInt seed, c10::SymInt offset, std::optional<bool> /*parallel*/,
                            std::optional<bool> /*sync*/) {
  TorchCall call("_npu_dropout_gen_mask", "self", self);
  call.check(p >= 0 && p <= 1, "p must be between 0 and 1, got ", p);
  const ops::Shape shape(C10_AS_INTARRAYREF_SLOW(size));
  return draw_mask(call, shape.numel(), 1 - p, seed.expect_int(), offset.expect_int());
}
// NOLINTEND(performance-unnecessary-value-param)

// Also for a state that is drawn at each replay of a graph.
at::Tensor attention_mask(TorchCall& call, const at::Tensor& query, int64_t count, double keep_prob,
                          RandomState state) {
  const std::shared_ptr<const RandomState> replayed = replayed_state(state);
  if (!replayed) return draw_mask(call, count, keep_prob, state.seed, state.offset);
  Stream& stream = current_stream(query.device().index());
  if (capture_of(stream) == nullptr) {
    return draw_mask(call, count, keep_prob, replayed->seed, replayed->offset);
  }
  at::Tensor mask = query.new_empty({(count + 127) / 128 * 16}, at::kByte);
  run_at_replay(stream, "attention's dropout mask", [=] {
    TorchCall later("npu_fusion_attention", "query", mask);
    mask.copy_(draw_mask(later, count, keep_prob, replayed->seed, replayed->offset));
  });
  return mask;
}

// How softmax_max and softmax_sum hold a [B, N, Sq] statistic.
class StatisticsLayout {
 public:
  static constexpr int64_t kCopies = 8;

  StatisticsLayout(const Problem& problem, bool packed, bool token_major)
      : packed_(packed), heads_(problem.query.size(1)) {
    const int64_t tokens = problem.query.size(2);
    if (!packed || token_major) return;

    // One [N, Sq] block for each sequence, and one for any tokens after the last.
    std::vector<int64_t> table(2 * tokens);
    const auto add_block = [&](Range rows) {
      for (int64_t i = 0; i < rows.size; ++i) {
        table[rows.begin + i] = rows.begin * heads_ + i;
        table[tokens + rows.begin + i] = rows.size;
      }
    };
    for (const Sequence& sequence : problem.sequences) add_block(sequence.rows);
    const int64_t end = problem.sequences.back().rows.end();
    add_block({end, tokens - end});
    const at::Tensor both = upload(table, at::kLong, problem.query).view({2, tokens});
    places_ = both[0].addcmul(at::arange(heads_, both.options()).unsqueeze(1), both[1]).flatten();
  }

  at::Tensor write(const at::Tensor& statistic) const {
    at::Tensor values = packed_ ? statistic[0].t() : statistic;
    if (places_.defined()) {
      values = values.new_empty(places_.sizes())
                   .index_copy_(0, places_, statistic.flatten())
                   .view(values.sizes());
    }
    at::DimVector sizes(values.sizes());
    sizes.push_back(kCopies);
    return values.new_empty(sizes).copy_(values.unsqueeze(-1));
  }

  at::Tensor read(const Composition& call, const Arguments& arguments, std::string_view name,
                  const Problem& problem) const {
    const at::Tensor tensor = arguments.tensor(name);
    const int64_t items = problem.query.size(0), tokens = problem.query.size(2);
    if (!packed_) {
      call.expect(name, tensor, {at::kFloat}, {{items, heads_, tokens, kCopies}});
      return tensor.select(-1, 0);
    }
    call.expect(name, tensor, {at::kFloat}, {{tokens, heads_, kCopies}});
    const at::Tensor values = tensor.select(-1, 0);
    return places_.defined() ? values.flatten().index_select(0, places_).view({1, heads_, tokens})
                             : values.t().unsqueeze(0);
  }

 private:
  bool packed_;
  int64_t heads_;
  at::Tensor places_;  // Where each [N, T] value goes, if they are in blocks.
};

void add_mask(const Composition& call, const Arguments& arguments, bool packed, Problem& problem) {
  const at::Tensor mask =
      apply_sparse_mode(call, arguments, arguments.integer("sparse_mode"), problem);
  if (!mask.defined()) {
    // Only the inference operators take a compressed mask with leading axes.
    const at::Tensor compressed = arguments.tensor("atten_mask");
    if (compressed.defined()) call.expect_rank("atten_mask", compressed, 2, 2);
    return;
  }

  using Sizes = c10::IntArrayRef;
  const auto [items, heads, rows, keys] = score_shape(problem);
  const Sizes sizes = mask.sizes();
  const bool is_allowed = sizes == Sizes{rows, keys} || sizes == Sizes{1, 1, rows, keys} ||
                          (!packed && (sizes == Sizes{items, 1, rows, keys} ||
                                       sizes == Sizes{items, heads, rows, keys}));
  if (!is_allowed) {
    const std::string message =
        concat(call.name(), ": atten_mask must have shape [Sq, Skv], [1, 1, Sq, Skv]",
               packed ? "" : ", [B, 1, Sq, Skv] or [B, N, Sq, Skv]", " where [B, N, Sq, Skv] is ",
               Sizes{items, heads, rows, keys}, ", got ", sizes);
    if (mask.dim() != 4 || sizes[3] != keys ||
        !at::is_expandable_to(sizes, {items, heads, rows, keys})) {
      throw Error(ErrorDomain::kOps, ErrorCode::kValue, message);
    }
    refuse(rules::kAttentionMaskShape, message);
  }
  problem.hidden = mask.dim() == 2 ? mask.unsqueeze(0).unsqueeze(0) : mask;
}

// What both directions read from their arguments.
struct Training {
  Training(const Composition& call, const Arguments& arguments)
      : layout(layout_name(call, arguments, {"BSH", "SBH", "BSND", "BNSD", "TND"})) {
    add_operands(call, arguments);
    add_sequences(call, arguments);
    add_mask(call, arguments, layout.packed(), problem);

    const auto [items, heads, rows, keys] = score_shape(problem);
    problem.scale = problem.bias_scale = arguments["scale"].toDouble();
    problem.bias = arguments.tensor("pse");
    call.unsupported("pse", problem.bias.defined() && layout.packed(), "in the layout TND");
    call.expect_if_given(
        "pse", problem.bias, {problem.query.scalar_type()},
        {{items, heads, rows, keys}, {1, heads, rows, keys}, {items, heads, 1, keys}});
    problem.sink = arguments.tensor("sink");
    call.expect_if_given("sink", problem.sink, {at::kFloat}, {{heads}});
    problem.keep_prob = arguments["keep_prob"].toDouble();
    call.check(problem.keep_prob > 0 && problem.keep_prob <= 1,
               "keep_prob must be above 0 and at most 1, got ", problem.keep_prob);

    const std::string& order = arguments["softmax_layout"].toStringRef();
    call.check(order.empty() || (order == "TND" && layout.packed()),
               "softmax_layout must be '', or 'TND' with that input_layout, got '", order, "'");
    statistics.emplace(problem, layout.packed(), !order.empty());
  }

  void add_operands(const Composition& call, const Arguments& arguments) {
    const at::Tensor query = arguments.tensor("query"), key = arguments.tensor("key"),
                     value = arguments.tensor("value");
    call.expect("query", query, kFloatTypes);
    call.expect("key", key, {query.scalar_type()});
    call.expect("value", value, {query.scalar_type()});
    problem.query = layout.view(call, "query", query, arguments.integer("head_num"));
    const int64_t kv_heads = layout.heads_of(call, "key", key, problem.query.size(3));
    problem.key = layout.view(call, "key", key, kv_heads);
    problem.value = layout.view(call, "value", value, kv_heads);
    check_operands(call, problem);
  }

  void add_sequences(const Composition& call, const Arguments& arguments) {
    const auto ranges = [&](std::string_view name, const at::Tensor& tensor) {
      const std::vector<int64_t> ends = arguments.integers(name);
      if (layout.packed()) return ranges_from_ends(call, name, ends, tensor.size(2));
      call.unsupported(name, !ends.empty(), "outside the layout TND");
      return std::vector<Range>{{0, tensor.size(2)}};
    };
    const std::vector<Range> rows = ranges("actual_seq_qlen", problem.query);
    problem.sequences = packed_sequences(call, rows, ranges("actual_seq_kvlen", problem.key));
    for (Sequence& sequence : problem.sequences) {
      sequence.items.size = problem.query.size(0);
      scores +=
          sequence.items.size * problem.query.size(1) * sequence.rows.size * sequence.keys.size;
    }
  }

  Layout layout;
  Problem problem;
  int64_t scores = 0;
  std::optional<StatisticsLayout> statistics;
};

void fusion_attention(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments arguments(op, *stack, kForwardNames);
  const at::Tensor query = arguments.tensor("query");
  Composition call(arguments.op(), "query", query);
  Training training(call, arguments);
  Problem& problem = training.problem;

  int64_t seed = 0, offset = 0;
  if (const at::Tensor mask = arguments.tensor("dropout_mask");
      problem.keep_prob < 1 && mask.defined()) {
    call.expect("dropout_mask", mask, {at::kByte});
    call.check(mask.numel() * 8 >= training.scores, "dropout_mask must have a bit for each of the ",
               training.scores, " scores, got ", mask.numel(), " bytes");
    problem.dropout_mask = mask;
    seed = arguments.integer("seed");
    offset = arguments.integer("offset");
  } else if (problem.keep_prob < 1) {
    const RandomState state = take_random_state(query.device().index());
    seed = state.seed;
    offset = state.offset;
    problem.dropout_mask = attention_mask(call, query, training.scores, problem.keep_prob, state);
  }

  problem.needs_true_max = true;
  problem.wants_copies = !training.layout.packed();
  const Result result = forward(problem);
  const auto [max, sum] = result.copies.max.defined()
                              ? result.copies
                              : Statistics{training.statistics->write(result.statistics.max),
                                           training.statistics->write(result.statistics.sum)};
  torch::jit::push(*stack, training.layout.restore(result.out), max, sum, query.new_empty({0}),
                   seed, offset, training.scores);
}

void fusion_attention_grad(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments arguments(op, *stack, kBackwardNames);
  const at::Tensor query = arguments.tensor("query");
  Composition call(arguments.op(), "query", query);
  Training training(call, arguments);
  Problem& problem = training.problem;
  if (problem.keep_prob < 1) {
    problem.dropout_mask =
        attention_mask(call, query, training.scores, problem.keep_prob,
                       {.seed = arguments.integer("seed"), .offset = arguments.integer("offset")});
  }

  const auto like_out = [&](std::string_view name) {
    call.expect(name, arguments.tensor(name), {query.scalar_type()});
    at::Tensor heads =
        training.layout.view(call, name, arguments.tensor(name), problem.query.size(1));
    call.check(heads.sizes().slice(0, 3) == problem.query.sizes().slice(0, 3) &&
                   heads.size(3) == problem.value.size(3),
               name, " must have the shape of the attention's output, got ",
               arguments.tensor(name).sizes(), " for a query of shape ", query.sizes());
    return heads;
  };
  const auto statistic = [&](std::string_view name) {
    return training.statistics->read(call, arguments, name, problem);
  };
  const Gradients grads =
      backward(problem, like_out("attention_in"),
               {statistic("softmax_max"), statistic("softmax_sum")}, like_out("dy"));
  torch::jit::push(*stack, training.layout.restore(grads.query), training.layout.restore(grads.key),
                   training.layout.restore(grads.value),
                   grads.bias.defined() ? grads.bias.contiguous() : grads.bias,
                   grads.sink.defined() ? grads.sink : query.new_empty({0}, at::kFloat));
}

// Calls an operator with what `value_of` gives for each argument's name, or else with its default.
template <class Lookup>
Stack call_by_name(const char* name, const Lookup& value_of) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  Stack stack;
  for (const c10::Argument& argument : op.schema().arguments()) {
    const c10::IValue value = value_of(argument.name());
    stack.push_back(value.isNone() ? argument.default_value().value_or(value) : value);
  }
  op.callBoxed(stack);
  return stack;
}

class FusionAttention : public torch::autograd::Function<FusionAttention> {
 public:
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  // The first five have gradients. `results` receives the operator's own, the integers included.
  static Tensors forward(Context* context, const at::Tensor& query, const at::Tensor& key,
                         const at::Tensor& value, const MaybeTensor& pse, const MaybeTensor& sink,
                         const Arguments* arguments, Stack* results) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    *results = call_by_name("npu::npu_fusion_attention",
                            [&](std::string_view name) { return (*arguments)[name]; });
    Tensors outputs;
    for (int i = 0; i < 4; ++i) outputs.push_back(std::move((*results)[i]).toTensor());

    context->save_for_backward({query, key, value, given(pse), given(sink),
                                arguments->tensor("atten_mask"), outputs[0], outputs[1],
                                outputs[2]});
    for (const char* name : kSavedSettings) context->saved_data[name] = (*arguments)[name];
    context->saved_data["scale_value"] = (*arguments)["scale"];
    context->saved_data["seed"] = (*results)[4];
    context->saved_data["offset"] = (*results)[5];
    context->mark_non_differentiable({outputs[1], outputs[2], outputs[3]});
    context->set_materialize_grads(false);
    return outputs;
  }

  static Tensors backward(Context* context, const Tensors& grads) {
    if (!grads[0].defined()) return Tensors(7);
    const Tensors saved = context->get_saved_variables();
    auto values = context->saved_data;
    values["dy"] = grads[0];
    for (size_t i = 0; i < saved.size(); ++i) {
      if (saved[i].defined()) values[kSavedTensors[i]] = saved[i];
    }
    const Stack results = call_by_name("npu::npu_fusion_attention_grad",
                                       [&](const std::string& name) { return values[name]; });
    Tensors inputs(7);
    for (size_t i = 0; i < results.size(); ++i) {
      if (saved[i].defined()) inputs[i] = results[i].toTensor();
    }
    return inputs;
  }

 private:
  static constexpr std::array kSavedTensors{"query",        "key",         "value",
                                            "pse",          "sink",        "atten_mask",
                                            "attention_in", "softmax_max", "softmax_sum"};
  static constexpr std::array kSavedSettings{"head_num",         "input_layout", "keep_prob",
                                             "pre_tockens",      "next_tockens", "actual_seq_qlen",
                                             "actual_seq_kvlen", "sparse_mode",  "softmax_layout"};
};

void fusion_attention_autograd(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments arguments(op, *stack);
  const auto optional = [&](std::string_view name) {
    return arguments.tensor(name).defined() ? MaybeTensor(arguments.tensor(name)) : std::nullopt;
  };
  const auto required = [&](std::string_view name) {
    if (!optional(name)) npu_device_of(arguments.op(), name, {});
    return arguments.tensor(name);
  };
  if (optional("pse") && optional("pse")->requires_grad() && at::GradMode::is_enabled()) {
    refuse(rules::kAttentionBiasGradient, concat(arguments.op(), ": pse requires grad"));
  }
  Stack results;
  const auto outputs =
      FusionAttention::apply(required("query"), required("key"), required("value"), optional("pse"),
                             optional("sink"), &arguments, &results);
  std::ranges::copy(outputs, results.begin());
  stack->insert(stack->end(), results.begin(), results.end());
}

// The _v3 operators have the sequence lengths, the seed and the offset in tensors.
Stack call_without_tensors(const char* op, const Arguments& arguments) {
  return call_by_name(op, [&](std::string_view name) -> c10::IValue {
    const c10::IValue& value = arguments[name];
    const bool is_list = name.starts_with("actual_seq_");
    if (!value.isTensor() || !(is_list || name == "seed" || name == "offset")) return value;
    const at::Tensor& tensor = value.toTensor();
    if (!c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false)) {
      throw Error(ErrorDomain::kOps, ErrorCode::kType,
                  concat(arguments.op(), ": ", name, " must hold integers, got ", tensor.dtype()));
    }
    if (!is_list) return tensor.item<int64_t>();
    std::vector<int64_t> ends;
    for (const at::Tensor& end : tensor.cpu().flatten().unbind())
      ends.push_back(end.item<int64_t>());
    return ends;
  });
}

void fusion_attention_v3(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments arguments(op, *stack);
  const Stack results = call_without_tensors("npu::npu_fusion_attention", arguments);
  const auto on_cpu = [&](const c10::IValue& number) {
    return results[0].toTensor().new_full({1}, number.toScalar(),
                                          at::dtype(at::kLong).device(at::kCPU));
  };
  stack->insert(stack->end(), results.begin(), results.begin() + 4);
  torch::jit::push(*stack, on_cpu(results[4]), on_cpu(results[5]));
}

void fusion_attention_grad_v3(const c10::OperatorHandle& op, Stack* stack) {
  const Stack results =
      call_without_tensors("npu::npu_fusion_attention_grad", Arguments(op, *stack));
  stack->insert(stack->end(), results.begin(), results.end());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  using torch::CppFunction;
  define(m,
         "_npu_dropout_gen_mask.Tensor(Tensor self, SymInt[] size, float p, SymInt seed, "
         "SymInt offset, *, bool? parallel=True, bool? sync=None) -> Tensor",
         &dropout_gen_mask);
  define(m,
         "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, "
         "str input_layout, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, "
         "float scale=1., float keep_prob=1., int pre_tockens=2147483647, "
         "int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
         "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, "
         "bool gen_mask_parallel=True, bool sync=False, str softmax_layout=\"\", "
         "Tensor? sink=None, Tensor? dropout_mask=None, SymInt seed=0, SymInt offset=0) "
         "-> (Tensor, Tensor, Tensor, Tensor, SymInt, SymInt, SymInt)",
         CppFunction::makeFromBoxedFunction<&fusion_attention>());
  m.impl("npu_fusion_attention", c10::DispatchKey::Autograd,
         CppFunction::makeFromBoxedFunction<&fusion_attention_autograd>());
  define(
      m,
      "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, "
      "int head_num, str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, "
      "Tensor? atten_mask=None, Tensor? softmax_max=None, Tensor? softmax_sum=None, "
      "Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., "
      "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
      "int inner_precise=0, SymInt seed=0, SymInt offset=0, SymInt numels=0, "
      "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, "
      "int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout=\"\", "
      "Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
      CppFunction::makeFromBoxedFunction<&fusion_attention_grad>());

  m.def(
      "npu_fusion_attention_v3(Tensor query, Tensor key, Tensor value, int head_num, "
      "str input_layout, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, "
      "float scale=1., float keep_prob=1., int pre_tockens=2147483647, "
      "int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
      "Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, int sparse_mode=0, "
      "bool gen_mask_parallel=True, bool sync=False, str softmax_layout=\"\", Tensor? sink=None) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
      CppFunction::makeFromBoxedFunction<&fusion_attention_v3>());
  m.def(
      "npu_fusion_attention_grad_v3(Tensor query, Tensor key, Tensor value, Tensor dy, "
      "int head_num, str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, "
      "Tensor? atten_mask=None, Tensor? softmax_max=None, Tensor? softmax_sum=None, "
      "Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., "
      "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
      "int inner_precise=0, Tensor? seed=None, Tensor? offset=None, int[]? prefix=None, "
      "Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, int sparse_mode=0, "
      "bool gen_mask_parallel=True, bool sync=False, str softmax_layout=\"\", Tensor? sink=None) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
      CppFunction::makeFromBoxedFunction<&fusion_attention_grad_v3>());
}

}  // namespace anynpu::backend::attention
