// Parts of a tensor, and a tensor as a part of a larger one.

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <bit>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/out_form.h"

namespace anynpu::backend::layout {
namespace {

// Beyond any axis, and safe to add to a size.
constexpr int64_t kFar = int64_t{1} << 48;

void pad_with_zeros(Op& op, In input, Ints paddings, Out y) {
  op.no_effect("paddings", std::ssize(paddings) > 2 * input.rank(), "beyond two for each axis");
  Shape shape = input.shape;
  std::vector<int64_t> last_first(2 * input.rank());
  for (int i = 0; i < std::min(std::ssize(paddings), std::ssize(last_first)); ++i) {
    op.check_between("paddings", paddings[i], 0, INT32_MAX);
    shape = shape.with_size(i / 2, shape[i / 2] + paddings[i]);
    last_first[2 * (input.rank() - 1 - i / 2) + i % 2] = paddings[i];
  }
  Op::result(y, input.dtype, shape);
  if (!op.traces()) y = at::constant_pad_nd(*input, last_first);
}

void cut_box(Op& op, In self, Ints offsets, Ints size, Out y) {
  op.check(std::ssize(offsets) == self.rank() && std::ssize(size) == self.rank(),
           "offsets and size must have an element for each axis of ", self, ", got ",
           offsets.size(), " and ", size.size());
  for (int axis = 0; axis < self.rank(); ++axis) {
    op.check_between("offsets", offsets[axis], 0, self.shape[axis]);
    op.check_between("size", size[axis], 0, self.shape[axis] - offsets[axis]);
  }
  Op::result(y, self.dtype, Shape(size));
  if (op.traces()) return;
  y = *self;
  for (int axis = 0; axis < self.rank(); ++axis) y = y->narrow(axis, offsets[axis], size[axis]);
}

// The elements that one axis gives.
struct Stretch {
  int64_t axis;
  Size first;
  Size count;
  int64_t step;

  Tensor of(const Tensor& tensor) const {
    const int64_t last = first + (count - 1) * step;
    if (step > 0) return tensor.slice(axis, first, last + 1, step);
    return tensor.slice(axis, last, first + 1, -step).flip(axis);
  }
};

// As Python's `begin:end:step`.
Stretch python_slice(In self, int axis, MaybeInt begin, MaybeInt end, int64_t step) {
  step = std::clamp(step, -kFar, kFar);
  const Size size = self.shape[axis], low = step > 0 ? 0 : -1, high = size + low;
  const auto place = [&](int64_t index) {
    index = std::clamp(index, -kFar, kFar);
    return index < 0 ? max(size + index, low) : min(Size(index), high);
  };
  const Size first = begin ? place(*begin) : (step > 0 ? low : high);
  const Size stop = end ? place(*end) : (step > 0 ? high : low);
  const Size length = max(step > 0 ? stop - first : first - stop, Size(0));
  return {axis, first, (length + (std::abs(step) - 1)) / std::abs(step), step};
}

void strided_slice(Op& op, In self, Ints begin, Ints end, Ints strides, int64_t begin_mask,
                   int64_t end_mask, int64_t ellipsis_mask, int64_t new_axis_mask,
                   int64_t shrink_axis_mask, Out y) {
  op.check(begin.size() == end.size() && end.size() == strides.size() && end.size() < 32,
           "begin, end and strides must have one length below 32, got ", begin.size(), ", ",
           end.size(), " and ", strides.size());
  op.check(std::popcount(static_cast<uint64_t>(ellipsis_mask)) <= 1,
           "ellipsis_mask must have at most one bit, got ", ellipsis_mask);
  const int entries = static_cast<int>(begin.size());
  const int indexed = std::popcount(
      static_cast<uint64_t>(~(ellipsis_mask | new_axis_mask) & ((int64_t{1} << entries) - 1)));
  op.check(indexed <= self.rank(), "begin indexes ", indexed, " axes of ", self);

  bool is_plain = entries == self.rank() &&
                  (begin_mask | end_mask | ellipsis_mask | new_axis_mask | shrink_axis_mask) == 0;
  Shape shape;
  std::vector<Stretch> stretches;
  for (int i = 0, axis = 0; i <= entries; ++i) {
    const auto has = [i](int64_t mask) { return (mask >> i & 1) != 0; };
    if (i == entries) {
      shape = shape + self.shape.from(axis);
    } else if (has(ellipsis_mask)) {
      shape = shape + self.shape.from(axis).before(self.rank() - indexed);
      axis += self.rank() - indexed;
    } else if (has(new_axis_mask)) {
      shape = shape + Shape{1};
    } else if (has(shrink_axis_mask)) {
      op.check(strides[i] > 0, "strides must be positive where an axis shrinks, got ", strides[i]);
      const Size size = self.shape[axis];
      op.check_between("begin", begin[i], 0 - size, size - 1);
      stretches.push_back({axis++, begin[i] < 0 ? size + begin[i] : Size(begin[i]), 1, 1});
    } else {
      op.check(strides[i] != 0, "strides must not hold 0");
      is_plain &= strides[i] > 0 && 0 <= begin[i] && begin[i] <= end[i] &&
                  (op.traces() || end[i] <= self.shape[axis]);
      stretches.push_back(python_slice(self, axis++, has(begin_mask) ? MaybeInt() : begin[i],
                                       has(end_mask) ? MaybeInt() : end[i], strides[i]));
      shape = shape + Shape{stretches.back().count};
    }
  }
  op.limit(rules::kFusedForm, is_plain || ops::chip_is(k950),
           "before the 950, it takes a rising range within each axis, and no mask");
  op.limit(rules::kMaxRank, shape.rank() <= 8,
           "the result cannot be larger than 8 dimensions, got shape ", shape);
  Op::result(y, self.dtype, shape);
  if (op.traces() || shape.empty()) return;
  y = *self;
  for (const Stretch& stretch : stretches) y = stretch.of(*y);
}

constexpr int64_t kChannelBlock = 16;

// The first channel of `blocks` blocks, which must exist in the padded format NC1HWC0.
int64_t check_blocks(const Op& op, In x, std::string_view name, const at::Scalar& offset,
                     int64_t blocks) {
  op.check(offset.isIntegral(false), name, " must be an integer, got ", offset.toDouble());
  op.check_between(name, offset.toLong(), 0,
                   (x.shape[1] + (kChannelBlock - 1)) / kChannelBlock - blocks);
  return offset.toLong() * kChannelBlock;
}

void add_channels(Op& op, In self, In other, const at::Scalar& offset1, const at::Scalar& offset2,
                  const at::Scalar& c1_len, Out y) {
  op.check_tensor(self, kFloats);
  op.check_rank(self, 4, 5);
  op.check_rank(other, self.rank());
  op.check_tensor(other, {self.dtype}, {self.shape.with_size(1, other.shape[1])});
  op.check(c1_len.isIntegral(false), "c1_len must be an integer, got ", c1_len.toDouble());
  const int64_t blocks = c1_len.toLong();
  op.check_between("c1_len", blocks, 1, (self.shape[1] + (kChannelBlock - 1)) / kChannelBlock);
  const int64_t first1 = check_blocks(op, self, "offset1", offset1, blocks),
                first2 = check_blocks(op, other, "offset2", offset2, blocks);
  Op::result(y, self.dtype, self.shape.with_size(1, blocks * kChannelBlock));
  if (op.traces()) return;
  y = self->new_zeros(plain(y.shape));
  for (const Tensor& part : {self->slice(1, first1, first1 + y.shape[1]),
                             other->slice(1, first2, first2 + y.shape[1])}) {
    y->narrow(1, 0, part.size(1)).add_(part);
  }
}

constexpr const char* kIndexingArguments =
    "(Tensor self, int[] begin, int[] end, int[] strides, int begin_mask=0, int end_mask=0, int "
    "ellipsis_mask=0, int new_axis_mask=0, int shrink_axis_mask=0";

}  // namespace

const Operator kPad({
    .schema = "npu_pad(Tensor input, int[] paddings) -> Tensor",
    .summary = "Adds zeros. `paddings` has a pair for each axis, from the first axis on.",
    .examples = "half(n, 3), [1, 0, 2, 1]",
    .body = pad_with_zeros,
    .deprecated = "torch.nn.functional.pad",
});

const Operator kSlice({
    .schema = "npu_slice(Tensor self, int[] offsets, int[] size) -> Tensor",
    .summary = "`size` elements of each axis, from `offsets` on.",
    .examples = "half(n, 4), [0, 1], [n, 2]",
    .body = cut_box,
    .deprecated = "torch.slice",
});

const Operator kSliceOut(
    out_form(kSlice, {"npu_slice.out(Tensor self, int[] offsets, int[] size", kIntoOut},
             "half(n, 4), [0, 1], [n, 2], out=half(n, 2)"));

const Operator kIndexing({
    .schema = {"npu_indexing", kIndexingArguments, ") -> Tensor"},
    .summary =
        "`self[begin[0]:end[0]:strides[0], ...]`, as in NumPy. Bit `i` of a mask leaves out "
        "entry `i`'s begin or end, or makes the entry `...`, `None` or the index `begin[i]`.",
    .examples = "half(n, 6), [1, 1], [n, 4], [1, 2]",
    .body = strided_slice,
    .deprecated = "",
});

const Operator kIndexingOut(out_form(kIndexing, {"npu_indexing.out", kIndexingArguments, kIntoOut},
                                     "half(4, n), [1, 0], [3, n], [1, 1], out=half(2, n)"));

const Operator kStrideAdd({
    .schema = "npu_stride_add(Tensor self, Tensor other, Scalar offset1, Scalar offset2, Scalar "
              "c1_len) -> Tensor",
    .summary = "Adds `c1_len` blocks of 16 channels, from block `offset1` of `self` and `offset2` "
               "of `other`. Zeros fill a last block up.",
    .examples = "half(n, 32, 1, 2), half(n, 20, 1, 2), 0, 1, 1",
    .body = add_channels,
});

}  // namespace anynpu::backend::layout
