#include "torch/npu_ops/attention/arguments.h"

#include <ATen/ops/cat.h>

#include <cctype>

#include "ops/attention/triangle.h"
#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"

namespace anynpu::backend::attention {
namespace {

constexpr int64_t kCompressedSize = 2048;

// Programs write 65,535 or more for no window at all.
bool narrows(const Named& named, std::string_view window, Size tokens) {
  return named.given(window) && named.integer(window) < 65535 && named.integer(window) < tokens - 1;
}

}  // namespace

std::string_view Named::name(std::string_view common) const {
  const auto found = std::ranges::find(renames, common, &Rename::common);
  return found == renames.end() ? common : found->own;
}

std::array<int64_t, 4> Layout::places() const {
  std::string axes = has('B') ? "" : "B";
  for (const char letter : letters_) {
    axes += letter == 'H' ? "ND" : std::string(1, letter == 'T' ? 'S' : letter);
  }
  const auto place = [&](char letter) { return static_cast<int64_t>(axes.find(letter)); };
  return {place('B'), place('N'), place('S'), place('D')};
}

Shape Layout::check(const Op& op, In tensor, Size heads) const {
  if (tensor.rank() != std::ssize(letters_) || tensor.shape[-1] == 0) {
    op.fail(ErrorCode::kValue, tensor.name, " must have the layout ", letters_, ", got shape ",
            tensor.shape);
  }
  const auto size = [&](char letter) {
    return tensor.shape[static_cast<int64_t>(letters_.find(letter))];
  };
  op.check(heads > 0 && (has('H') ? size('H') % heads == 0 : size('N') == heads), tensor.name,
           " must have ", heads, " heads in the layout ", letters_, ", got shape ", tensor.shape);
  return {has('B') ? size('B') : Size(1), heads, size(packed() ? 'T' : 'S'),
          has('H') ? size('H') / heads : size('D')};
}

Size Layout::heads_of(const Op& op, In tensor, Size head_size) const {
  op.check_rank(tensor, static_cast<int>(letters_.size()));
  if (!has('H')) return tensor.shape[static_cast<int64_t>(letters_.find('N'))];
  op.check(tensor.shape[-1] % head_size == 0, tensor.name, " must have heads of size ", head_size,
           ", got shape ", tensor.shape);
  return tensor.shape[-1] / head_size;
}

Shape Layout::shape_of(const Shape& heads) const {
  std::vector<Size> sizes;
  for (const char letter : letters_) {
    const size_t axis = std::string_view("BNSD").find(letter == 'T' ? 'S' : letter);
    sizes.push_back(letter == 'H' ? heads[1] * heads[3] : heads[static_cast<int64_t>(axis)]);
  }
  return Shape(sizes);
}

at::Tensor Layout::view(const at::Tensor& tensor, int64_t heads) const {
  const at::Tensor split =
      has('H') ? tensor.unflatten(-1, {heads, tensor.size(-1) / heads}) : tensor;
  return (has('B') ? split : split.unsqueeze(0)).permute(places());
}

std::string check_layout(const Op& op, std::initializer_list<std::string_view> allowed) {
  std::string name = op.arguments()["input_layout"].toStringRef();
  for (char& letter : name) letter = static_cast<char>(std::toupper(static_cast<uint8_t>(letter)));
  op.check_choice("input_layout", name, allowed);
  return name;
}

void check_operands(const Op& op, const Shape& query, const Shape& key, const Shape& value) {
  op.check(query[0] == key[0] && query[3] == key[3] && key.before(3) == value.before(3),
           "query, key and value must agree in batch and head size, and the last two in heads "
           "and length; as [B, N, S, D] they are ",
           query, ", ", key, " and ", value);
  op.check(key[1] > 0 && query[1] % key[1] == 0,
           "the query's heads must be a multiple of the key's, got ", query[1], " and ", key[1]);
}

Shape check_rope(const Op& op, In rope, const Shape& part, const Shape& whole) {
  op.check(part.before(3) == whole.before(3), rope.name,
           " must differ from its tensor in the head size alone, got shape ", rope.shape);
  return whole.with_size(3, whole[3] + part[3]);
}

// With the heads inside the tokens, as most layouts have them.
at::Tensor with_rope(const at::Tensor& heads, const at::Tensor& rope) {
  return at::cat({heads.transpose(1, 2), rope.transpose(1, 2)}, 3).transpose(1, 2);
}

Lengths Lengths::from_ends(const Op& op, std::string_view argument, Sizes ends, Size tokens) {
  op.check(!ends.empty(), argument, " is required when the sequences are packed");
  size_t used = ends.size();
  while (used > 0 && ends[used - 1] == 0) --used;  // Trailing zeros are unused entries.
  Lengths lengths{std::vector<Size>(ends.size(), 0), std::ssize(ends)};
  for (size_t i = 0; i < used; ++i) {
    const Size begin = i > 0 ? ends[i - 1] : Size(0);
    op.check(begin <= ends[i] && ends[i] <= tokens, argument,
             " must be cumulative and at most the ", tokens, " tokens, got ", ends[i], " after ",
             begin);
    lengths.values[i] = ends[i] - begin;
  }
  return lengths;
}

Lengths Lengths::within(const Op& op, std::string_view argument, Sizes lengths, Size tokens) {
  op.check(!lengths.empty(), argument, " must not be empty");
  Size sum = 0;
  for (const Size length : lengths) {
    op.check(length >= 0, argument, " must not be negative, got ", length);
    op.check(length <= tokens - sum, argument, " must add up to at most the ", tokens,
             " tokens, got ", length, " after ", sum);
    sum = sum + length;
  }
  return {{lengths.begin(), lengths.end()}, std::ssize(lengths)};
}

Size Lengths::total() const {
  Size sum = 0;
  for (const Size value : values) sum = sum + value;
  return values.size() == 1 ? sum * count : sum;
}

Size Lengths::longest() const {
  if (values.size() == 1) return values[0];
  Size most = 0;
  for (const Size value : values) most = max(most, value);
  return most;
}

std::vector<Range> Lengths::ranges(std::optional<int64_t> step) const {
  std::vector<Range> all;
  for (int64_t i = 0, end = 0; i < count; end = all[i++].end())
    all.push_back({step ? i * *step : end, (*this)[i]});
  return all;
}

Shape check_scores(const Op& op, const Lengths& rows, const Lengths& keys, Size heads) {
  op.check(rows.count == keys.count,
           "the query's and the key's sequence lengths must be equally many, got ", rows.count,
           " and ", keys.count);
  return {rows.count, heads, rows.longest(), keys.longest()};
}

std::vector<Sequence> packed_sequences(const std::vector<Range>& rows,
                                       const std::vector<Range>& keys) {
  std::vector<Sequence> sequences;
  sequences.reserve(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) sequences.push_back({{0, 1}, rows[i], keys[i]});
  return sequences;
}

at::Tensor as_one_item(const at::Tensor& heads) {
  return heads.transpose(1, 2).flatten(0, 1).unsqueeze(0).transpose(1, 2);
}

Result from_one_item(Result result, int64_t items, int64_t rows) {
  if (result.out.size(0) == items) return result;
  for (at::Tensor* part : {&result.out, &result.statistics.max, &result.statistics.sum})
    *part = (*part)[0].unflatten(1, {items, rows}).transpose(0, 1);
  return result;
}

// Ascend does not read the mask. We read the corner that the scores would have.
void check_triangle(Op& op, In mask, int64_t rows, int64_t columns, std::string_view rule) {
  if (!applies(rules::kCompressedMask) || settings().rules != RuleMode::kEnforce) return;
  constexpr int64_t kRun = ops::CheckTriangle::kRun;
  const int64_t runs = min((columns + kRun - 1) / kRun, mask.shape[-1] / kRun);
  const ops::Strided values = op.strided(mask, 1);
  op.launch(ops::CheckTriangle{.count = min(rows, mask.shape[-2]) * runs,
                               .runs = runs,
                               .mask = values.tensor.as<uint8_t>(),
                               .row_stride = values.strides[mask.rank() - 2],
                               .report = op.reporter(rule)});
}

bool is_compressed(In mask) {
  return mask.rank() >= 2 && mask.rank() <= 4 &&
         mask.shape.from(-2) == Shape{kCompressedSize, kCompressedSize} &&
         mask.shape.before(-2).numel() == 1;
}

Masking::Masking(const Named& named, int64_t sparse_mode, const Shape& scores)
    : mask(named.tensor("atten_mask")), compressed(mask.present() && sparse_mode >= 2) {
  const Op& op = named.op;
  if (sparse_mode < 0 || sparse_mode > 4) {
    op.fail(ErrorCode::kNotSupported, "sparse_mode ", sparse_mode,
            " is not supported: it must be 0 to 4");
  }
  const bool has_windows = sparse_mode == 0 || sparse_mode == 4;
  if (!mask.present()) {
    op.no_effect("sparse_mode", (sparse_mode == 2 || sparse_mode == 3) && scores[2] > 1,
                 "without atten_mask");
    // A single query is the last token, for which causal attention is full.
    op.no_effect(named.name("pre_tokens"), has_windows && narrows(named, "pre_tokens", scores[3]),
                 "without atten_mask");
    op.no_effect(named.name("next_tokens"),
                 has_windows && narrows(named, "next_tokens", scores[3]) && scores[2] > 1,
                 "without atten_mask");
    return;
  }
  op.check_tensor(mask, {kBool, kUInt8, kInt8});
  op.check(!compressed || is_compressed(mask), "with sparse_mode ", sparse_mode,
           ", atten_mask must be the compressed mask of shape [2048, 2048], got ", mask.shape);
  band_ends_at_last_key = sparse_mode >= 3;
  if (has_windows) {
    const auto bound = [&](std::string_view name) {
      return std::clamp(named.integer(name), -Band::kUnbounded, Band::kUnbounded);
    };
    band = {-bound("pre_tokens"), bound("next_tokens")};
    op.check(band.low <= band.high, named.name("pre_tokens"), " and ", named.name("next_tokens"),
             " must leave a band of keys, got ", -band.low, " and ", band.high);
  } else if (compressed) {
    op.no_effect(named.name("pre_tokens"), narrows(named, "pre_tokens", scores[3]),
                 "with sparse_mode 2 or 3");
    band.high = 0;
  }
}

void Masking::apply(Op& op, const Shape& scores, const Shape& shape, Problem& problem) const {
  problem.band = band;
  problem.band_ends_at_last_key = band_ends_at_last_key;
  if (compressed) {
    check_triangle(
        op, mask, scores[2], scores[3],
        "with sparse_mode 2, 3 or 4, atten_mask must be set above its diagonal and nowhere else, "
        "which row {value} is not. Pass any other mask with sparse_mode 0 or 1 [chip rule "
        "compressed-mask]");
  }
  if (by_score()) problem.hidden = mask->to(at::kBool).view(plain(shape));
}

void token_workspace(Op& op, Out workspace) {
  workspace = op.arguments().tensor("query").new_zeros({1}, at::kByte);
}

}  // namespace anynpu::backend::attention
