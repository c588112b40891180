#include "torch/npu_ops/sparse/batch.h"

#include "ops/cast/cast.h"
#include "ops/index/checks.h"
#include "runtime/settings.h"
#include "torch/npu_ops/attention/chunks.h"

namespace anynpu::backend::sparse {

Tensor Selection::of(const Tensor& cache) const {
  // As bytes, since PyTorch does not index 8-bit floats everywhere.
  const Tensor rows = (cache.element_size() == 1 ? cache.view(at::kByte) : cache).squeeze(-2);
  const int64_t size = rows.size(1);
  const bool flat = rows.dim() == 2 || rows.size(0) == 1 || rows.stride(0) == size * rows.stride(1);
  const Tensor found =
      flat ? rows.flatten(0, -2).index_select(0, slots_.flatten()).unflatten(0, slots_.sizes())
           : rows.index({slots_.floor_divide(size), slots_.remainder(size)});
  return found.masked_fill_(hidden_.unsqueeze(2), 0);
}

void Selection::add_to(const Tensor& sums, const Tensor& values) const {
  sums.index_add_(0, slots_.flatten(), values.masked_fill_(hidden_.unsqueeze(2), 0).flatten(0, 1));
}

Batch::Batch(Op& op, const Given& given)
    : op_(op), given_(given), table_(op.tensor("block_table")) {
  check_layouts();
  check_lengths();
  const int64_t mode = op.arguments()["sparse_mode"].toOptional<int64_t>().value_or(3);
  op.check(mode == 0 || mode == 3, "sparse_mode must be 0 or 3, got ", mode);
  causal_ = mode == 3;
  for (const char* name : {"pre_tokens", "next_tokens"}) {
    // Programs write 65,535 or more for no window at all.
    op.unsupported(name, op.arguments()[name].toOptional<int64_t>().value_or(INT64_MAX) < 65535,
                   "as a window");
  }
  limit(op.traces() || !paged() || (block_size() % 16 == 0 && block_size() <= 1024),
        "a block has a multiple of 16 tokens up to 1,024, got ", given.key);
}

void Batch::check_layouts() const {
  const auto& [query, key, query_layout, key_layout, row_lengths, key_lengths] = given_;
  op_.check_choice("the query's layout", query_layout, {"BSND", "TND"});
  const bool is_paged =
      op_.check_choice("the key's layout", key_layout, {query_layout, "PA_BSND"}) == 1;
  op_.check(is_paged == paged(),
            "block_table must be given if and only if the key's layout is PA_BSND, got ",
            key_layout);
  op_.check_rank(query, query_layout == "TND" ? 3 : 4);
  op_.check_rank(key, key_layout == "TND" ? 3 : 4);
  for (const Arg* each : {&query, &key}) {
    op_.check(!each->shape.empty(), "Tensor ", each->name, " is empty, with shape ", each->shape);
  }
  op_.check(key.shape[-2] == 1, key.name, " must have one head, got shape ", key.shape);
}

void Batch::check_lengths() {
  const auto& [query, key, query_layout, key_layout, row_lengths, key_lengths] = given_;
  items_ = query.shape[0];
  if (query_layout == "TND") {
    op_.check_tensor(row_lengths, {kInt32});
    items_ = row_lengths.numel();
    op_.check(items_ > 0, row_lengths.name, " must not be empty");
  }
  op_.check_optional(row_lengths, {kInt32}, {{items_}});
  if (key_layout == "BSND") {
    op_.check(key.shape[0] == items_, key.name, " must have the query's ", items_,
              " sequences, got shape ", key.shape);
    op_.check_optional(key_lengths, {kInt32}, {{items_}});
  } else {
    op_.check_tensor(key_lengths, {kInt32}, {{items_}});
  }
  if (!paged()) return;
  op_.check_tensor(table_, {kInt32});
  op_.check(table_.rank() == 2 && table_.shape[0] >= items_ && table_.shape[1] > 0,
            "block_table must have a row for each of the ", items_, " sequences, got shape ",
            table_.shape);
}

Size Batch::capacity() const {
  return paged() ? table_.shape[1] * block_size() : given_.key.shape[-3];
}

Shape Batch::statistics_shape() const {
  const Shape& query = given_.query.shape;
  return query.before(-3) + Shape{1, query[-3], heads()};
}

Size Batch::check_indices(In indices) const {
  op_.check_tensor(indices, {kInt32});
  op_.check(!indices.shape.empty() && indices.rank() > 0, "Tensor ", indices.name,
            " is empty, with shape ", indices.shape);
  const Size width = indices.shape[-1];
  op_.check_tensor(indices, {kInt32}, {for_queries({1, width}), for_queries({width})});
  return width;
}

ops::PlaceQueries::Lengths Batch::report_lengths(In lengths, int64_t room, bool packed) const {
  if (!lengths.present()) return {nullptr, room, packed};
  const ops::Tensor values = op_.dense(lengths);
  if (packed) {
    op_.launch(ops::CheckAscending{
        .count = items_,
        .values = {values.data, values.dtype},
        .most = room,
        .report = op_.reporter("cumulative sequence lengths must stay in order, and within the "
                               "{bound} tokens, got {value}")});
  } else {
    op_.launch(ops::CheckRange{
        .count = items_,
        .values = {values.data, values.dtype},
        .bound = room + 1,
        .report = op_.reporter("a sequence length must be from 0 to below {bound}, got {value}")});
  }
  return {values.as<int32_t>(), room, packed};
}

void Batch::place() {
  const Shape& query = given_.query.shape;
  const int64_t count = query.before(-2).numel();
  ops::Tensor places;
  op_.output(places, kInt64, {count, sizeof(ops::QueryPlace) / sizeof(int64_t)});
  op_.launch(ops::PlaceQueries{
      .count = count,
      .items = items_,
      .rows = report_lengths(given_.row_lengths, query[-3], given_.query_layout == "TND"),
      .keys = report_lengths(given_.key_lengths, capacity(), given_.key_layout == "TND"),
      .causal = causal_,
      .places = places.as<ops::QueryPlace>()});
  places_ = op_.made(places);
  if (paged()) dense_table_ = table_->contiguous();
}

std::vector<Range> Batch::chunks(int64_t each) const {
  return attention::chunks(op_, places_.size(0), each);
}

Tensor Batch::part(const Tensor& tensor, Range queries) const {
  return tensor.flatten(0, given_.query.rank() - 3).narrow(0, queries.begin, queries.size);
}

ops::KeySlots Batch::slots(TorchCall& call, Range queries) const {
  return {.places = call.dense("the places", places_).as<ops::QueryPlace>() + queries.begin,
          .table = call.dense("block_table", dense_table_).as<int32_t>(),
          .columns = paged() ? table_.shape[1] : Size(0),
          .blocks = given_.key.shape[0],
          .block_size = block_size(),
          .report = call.reporter(
              "block_table must name one of the cache's {bound} blocks, got {value}")};
}

Selection Batch::select(const Tensor& indices, Range queries, int64_t run) const {
  // A call keeps what its kernels use until it ends, so each chunk has one of its own.
  TorchCall call(op_.name(), indices);
  const int64_t width = indices.size(-1);
  ops::Tensor found;
  call.output(found, kInt64, {queries.size, width * run});
  call.launch(ops::SelectKeys{
      .count = found.numel(),
      .indices = call.dense("sparse_indices", part(indices, queries)).as<int32_t>(),
      .width = width,
      .run = run,
      .bound = (capacity() + run - 1) / run,
      .slot_of = slots(call, queries),
      .slots = found.as<int64_t>(),
      .report = call.reporter("sparse_indices must be from 0 to below {bound}, with only -1 after "
                              "a row's first -1, got {value}")});
  return Selection(call.made(found));
}

std::string_view layout_named(const Op& op, std::string_view argument) {
  const c10::IValue& text = op.arguments()[argument];
  return text.isNone() ? "BSND" : text.toStringView();
}

DType check_codes(const Op& op, In codes) {
  op.check_tensor(codes, {kInt8, kFloat8E4M3, kUInt8});
  const std::string argument = concat(codes.name, "_dtype");
  const DType dtype =
      op.check_dtype_named(argument, op.arguments()[argument].toOptional<int64_t>(), codes.dtype,
                           {codes.dtype == kUInt8 ? kHiFloat8 : codes.dtype});
  op.limit(rules::kSparseAttentionForm, dtype == kInt8 || ops::chip_is(k950), "only the 950 takes ",
           codes.name, " in ", dtype);
  return dtype;
}

Tensor decoded(Op& op, const Tensor& codes, DType dtype) {
  if (dtype != kHiFloat8) return codes.view(to_scalar_type(dtype)).to(at::kFloat);
  TorchCall call(op.name(), codes);
  ops::Tensor values;
  ops::decode_hifloat8(call, call.dense("the codes", codes), kFloat32, values);
  return call.made(values);
}

}  // namespace anynpu::backend::sparse
