// How a tensor lies in memory. A cast's gradient is that of a clone.

#include <ATen/ops/empty.h>

#include "runtime/hooks.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/device/formats.h"
#include "torch/device/options.h"
#include "torch/device/sharing.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::cast {
namespace {

// These take a tensor of any dtype and rank, which an Arg cannot describe.
Tensor self_of(const Op& op) { return op.arguments().at(0).toTensor(); }

int64_t allowed_format(int64_t wanted, int64_t rank) {
  if (!is_internal(wanted) || internal_formats_allowed()) return wanted;
  warn_once("internal format",
            "Cannot create tensor with internal format while "
            "torch.npu.config.allow_internal_format is False: it gets the base format.");
  return default_format(rank);
}

// The format that a cast really gives. Its second argument is a format, or a tensor that has one.
int64_t format_after_cast(const Op& op) {
  const Tensor self = self_of(op);
  const c10::IValue& second = op.arguments().at(1);
  const int64_t wanted = second.isTensor() ? format_of(second.toTensor()) : second.toInt();
  op.limit(rules::kInternalFormatWrite, !is_internal(format_of(self)) || self.is_contiguous(),
           "self is a non-contiguous view");
  if (is_fractal_nz(wanted)) return self.dim() < 2 ? kFormatNd : wanted;
  return allowed_format(wanted, self.dim());
}

// On Ascend they choose the size of a tile, and change no value.
void check_tile_dtypes(const Op& op) {
  for (const std::string_view name : {"customize_dtype", "input_dtype"}) {
    const MaybeInt number = op.arguments()[name].toOptional<int64_t>();
    op.check(!number || dtype_named(*number) != kUndefined, name,
             " must be a dtype that Ascend has, got number ", number.value_or(0));
  }
  op.limit(rules::kMissingOperator,
           !op.arguments().given("customize_dtype") || (settings().chip.family & kFromA2) != 0,
           "customize_dtype is not supported by the current soc version");
}

template <bool kInPlace>
void format_cast(Op& op, Out y) {
  check_tile_dtypes(op);
  const int64_t format = format_after_cast(op);
  y = self_of(op);
  if (format == format_of(*y)) return;
  // Between base formats nothing moves, and the input itself gets the label.
  if (!kInPlace && (is_internal(format) || is_internal(format_of(*y))))
    y = y->clone(c10::MemoryFormat::Contiguous);
  set_format(*y, format, y->sizes());
}

void empty_with_format(Op& op, Out y) {
  const Arguments& given = op.arguments();
  int64_t format = given["acl_format"].toInt();
  check_format(format);
  const MaybeInt dtype = given["dtype"].toOptional<int64_t>();
  op.check_between("dtype", dtype.value_or(0), 0,
                   static_cast<int64_t>(at::ScalarType::Undefined) - 1);
  op.check(given["layout"].toOptional<int64_t>().value_or(0) == 0, "layout must be strided");
  if (given.given("base_addr_aligned_kb"))
    warn_once("base_addr_aligned_kb", "base_addr_aligned_kb has no effect under anynpu.");
  const std::vector<int64_t> size = given["size"].toIntVector();
  if (!given["keep_format"].toOptional<bool>().value_or(true)) {
    format = allowed_format(format, std::ssize(size));
  }
  y = at::empty(
      size, given["dtype"].toOptional<c10::ScalarType>(), given["layout"].toOptional<c10::Layout>(),
      npu(index_of(given["device"].toOptional<c10::Device>().value_or(c10::kPrivateUse1))),
      given["pin_memory"].toOptional<bool>(), std::nullopt);
  const bool follows_rank =
      format == kFormatNd || format == kFormatNchw || (is_fractal_nz(format) && size.size() < 2);
  if (!follows_rank) set_format(*y, format, size);
}

void prefetch(Op& op, In self, int64_t max_size, int64_t offset) {
  op.check(max_size > 0, "max_size should be greater than zero, got ", max_size);
  op.check(offset >= 0, "offset should not be smaller than zero, got ", offset);
  op.check(self.bytes() > offset, "offset must be below the ", self.bytes(), " bytes of self, got ",
           offset);
}

constexpr const char* kCastOptions = ", *, int? customize_dtype=None, int? input_dtype=None) -> ";

}  // namespace

const Operator kGetFormat({
    .schema = "get_npu_format(Tensor self) -> int",
    .summary = "The tensor's [format](streams-and-memory.md).",
    .examples = "half(n, 32)",
    .body = +[](Op& op, Size& format) { format = format_of(self_of(op)); },
    .form = Form::kLabel,
});

const Operator kGetStorageSize({
    .schema = "get_storage_size(Tensor self) -> int",
    .summary = "The elements of its storage, with the format's padding.",
    .examples = "half(n, 32)",
    .body =
        +[](Op& op, Size& size) {
          size = op.size_of(self_of(op).storage().sym_nbytes()) / self_of(op).itemsize();
        },
    .form = Form::kLabel,
});

const Operator kFormatCast({
    .schema = {"npu_format_cast(Tensor self, int acl_format", kCastOptions, "Tensor"},
    .summary =
        "The same values in another [format](streams-and-memory.md), or in that of another tensor.",
    .examples = "half(n, 32), 29",
    .body = format_cast<false>,
    .form = Form::kLabel,
    .hints = "customize_dtype input_dtype",
    .format_form = "cast",
});

const Operator kFormatCastLike(kFormatCast,
                               {"npu_format_cast.Tensor(Tensor self, Tensor dst", kCastOptions,
                                "Tensor"},
                               "half(n, 32), half(2)");

const Operator kFormatCastInPlace({
    .schema = {"npu_format_cast_.acl_format(Tensor(a!) self, int acl_format", kCastOptions,
               "Tensor(a!)"},
    .summary = "`npu_format_cast` in place.",
    .examples = "half(n, 32), 29",
    .body = format_cast<true>,
    .form = Form::kLabel,
    .hints = "customize_dtype input_dtype",
    .format_form = "untraced",
});

const Operator kFormatCastLikeInPlace(kFormatCastInPlace,
                                      {"npu_format_cast_(Tensor(a!) self, Tensor src", kCastOptions,
                                       "Tensor(a!)"},
                                      "half(n, 32), half(2)");

const Operator kEmptyWithFormat({
    .schema = "empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, "
              "Device? device=None, bool? pin_memory=None, int acl_format=2, int? "
              "base_addr_aligned_kb=None) -> Tensor",
    .summary = "`torch.empty` in a format.",
    .examples = "[n, 32], acl_format=29",
    .body = empty_with_format,
    .form = Form::kLabel,
    .hints = "base_addr_aligned_kb",
    .format_form = "empty",
});

const Operator kEmptyWithAllowedFormat({
    .schema = "unsafe_empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? "
              "layout=None, Device? device=None, bool? pin_memory=None, int acl_format=2, bool "
              "keep_format=False) -> Tensor",
    .summary = "`empty_with_format`, but without `keep_format` it obeys "
               "`torch.npu.config.allow_internal_format`.",
    .examples = "[n, 32], acl_format=29, keep_format=True",
    .body = empty_with_format,
    .form = Form::kLabel,
    .format_form = "untraced",
});

const Operator kChangeDataPtr({
    .schema = "npu_change_data_ptr(Tensor dst, Tensor src, int index) -> int",
    .summary = "Makes the storage of `dst` a window on that of `src`, from its element `index` on.",
    .examples = "half(n), half(2 * n), 1",
    .body =
        +[](Op& op, Size& /*zero*/) {
          change_data_ptr(self_of(op), op.arguments().tensor("src"),
                          op.arguments()["index"].toInt());
        },
    .form = Form::kLabel,
});

const Operator kPrefetch({
    .schema = "npu_prefetch(Tensor self, Tensor? dependency, int max_size, int offset=0) -> ()",
    .summary = "Checks its arguments. The engines manage their caches themselves.",
    .examples = "half(n, 32), None, 64",
    .body = prefetch,
    .form = Form::kLabel,
    .hints = "dependency",
});

}  // namespace anynpu::backend::cast
