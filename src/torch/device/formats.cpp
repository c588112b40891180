#include "torch/device/formats.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>
#include <torch/csrc/jit/serialization/pickler_helper.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "runtime/error.h"
#include "torch/device/registration.h"
#include "torch/device/storage.h"

namespace anynpu::backend {
namespace {

enum class Padding : uint8_t {
  kBase,  // Not an internal format.
  kNone,
  kChannels,  // C, to a multiple of C0.
  kFilters,   // N to a multiple of 16, and C to one of C0.
  kMatrix,    // The last two axes, to multiples of 16 and C0.
};

struct Format {
  int8_t number;
  std::string_view name;
  Padding padding;
  int64_t c0 = 0;   // 0 stands for 32 with 1-byte elements, and 16 otherwise.
  size_t rank = 0;  // Of the layout that has the axes N and C.
};

constexpr auto kFormats = std::to_array<Format>({
    {kFormatNchw, "NCHW", Padding::kBase},
    {1, "NHWC", Padding::kBase},
    {kFormatNd, "ND", Padding::kBase},
    {3, "NC1HWC0", Padding::kChannels, 16, 4},
    {4, "FRACTAL_Z", Padding::kFilters, 16, 4},
    {12, "NC1HWC0_C04", Padding::kChannels, 4, 4},
    {16, "HWCN", Padding::kNone},
    {27, "NDHWC", Padding::kNone},
    {29, "FRACTAL_NZ", Padding::kMatrix},
    {kFormatNcdhw, "NCDHW", Padding::kBase},
    {32, "NDC1HWC0", Padding::kChannels, 16, 5},
    {33, "FRACTAL_Z_3D", Padding::kFilters, 16, 5},
    {35, "NC", Padding::kNone},
    {47, "NCL", Padding::kNone},
    {50, "FRACTAL_NZ_C0_16", Padding::kMatrix, 16},
    {51, "FRACTAL_NZ_C0_32", Padding::kMatrix, 32},
    {52, "FRACTAL_NZ_C0_2", Padding::kMatrix, 2},
    {53, "FRACTAL_NZ_C0_4", Padding::kMatrix, 4},
    {54, "FRACTAL_NZ_C0_8", Padding::kMatrix, 8},
});

const Format& find_format(int64_t number) {
  const auto* found = std::ranges::find(kFormats, number, &Format::number);
  if (found == kFormats.end()) fail(ErrorCode::kValue, number, " is not a storage format");
  return *found;
}

std::vector<int64_t> padded_sizes(const Format& format, c10::IntArrayRef logical, size_t itemsize) {
  std::vector<int64_t> sizes = logical.vec();
  const auto pad = [](int64_t& size, int64_t step) { size = (size + step - 1) / step * step; };
  const int64_t c0 = format.c0 != 0 ? format.c0 : 32 / std::min<int64_t>(itemsize, 2);
  if (format.padding == Padding::kMatrix) {
    while (sizes.size() < 2) sizes.insert(sizes.begin(), 1);
    pad(sizes[sizes.size() - 2], 16);
    pad(sizes.back(), c0);
  } else if (format.rank != 0) {
    if (sizes.size() > format.rank) {
      fail(ErrorCode::kValue, format.name, " takes at most ", format.rank,
           " dimensions, got shape ", logical);
    }
    if (sizes.size() < format.rank) sizes.insert(sizes.begin(), 1);  // They start at C.
    sizes.resize(format.rank, 1);
    pad(sizes[1], c0);
    if (format.padding == Padding::kFilters) pad(sizes[0], 16);
  }
  return sizes;
}

Allocation* allocation_behind(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.storage().device_type() == c10::kPrivateUse1
             ? allocation_of(tensor.storage().data_ptr())
             : nullptr;
}

// torch_npu's form of a checkpoint's metadata: the keys carry the content.
using Metadata = std::unordered_map<std::string, bool>;
constexpr std::string_view kFormatKey = "npu_format_/";
constexpr std::string_view kSizesKey = "base_sizes_/";

std::string key_of(std::string_view name, c10::IntArrayRef numbers) {
  std::string key(name);
  for (const int64_t number : numbers) key += concat(number, '/');
  return key;
}

// The format that Ascend converts this one from.
Format origin_of(const Format& format) {
  if (format.padding == Padding::kBase) return format;
  if (format.rank == 5 || format.name == "NDHWC") return find_format(kFormatNcdhw);
  return find_format(format.rank == 4 ? kFormatNchw : kFormatNd);
}

// Ascend takes this for the shape of the whole storage, of which the tensor may be any view.
std::vector<int64_t> base_sizes_of(const at::Tensor& tensor, const Allocation& allocation) {
  const c10::IntArrayRef chosen_for = allocation.base_sizes;
  if (is_internal(allocation.format))
    return (chosen_for.empty() ? tensor.sizes() : chosen_for).vec();
  const size_t rank = allocation.format == kFormatNcdhw ? 5 : 4;
  const auto elements = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
  for (const c10::IntArrayRef sizes : {chosen_for, tensor.sizes()}) {
    if (sizes.size() == rank && c10::multiply_integers(sizes) == elements) return sizes.vec();
  }
  std::vector<int64_t> flat(rank, 1);
  flat.back() = elements;
  return flat;
}

void save_format(const at::Tensor& tensor, Metadata& metadata) {
  const Allocation* allocation = allocation_behind(tensor);
  // A loaded storage starts as ND.
  if (allocation == nullptr || allocation->format == kFormatNd) return;
  const Format& format = find_format(allocation->format);
  const std::vector<int64_t> sizes = base_sizes_of(tensor, *allocation);
  metadata[key_of(kSizesKey, sizes)] = true;
  metadata[key_of("base_strides_/", c10::contiguous_strides(sizes))] = true;
  metadata[key_of("storage_sizes_/", sizes)] = true;  // Files hold the elements in logical order.
  metadata[concat("origin_format_/", origin_of(format).name)] = true;
  metadata[concat(kFormatKey, format.name)] = true;
}

void load_format(const at::Tensor& tensor, Metadata& metadata) {
  const Format* format = kFormats.end();
  std::vector<int64_t> sizes;
  for (const auto& entry : metadata) {
    const std::string_view key = entry.first;
    if (key.starts_with(kFormatKey)) {
      format = std::ranges::find(kFormats, key.substr(kFormatKey.size()), &Format::name);
    } else if (key.starts_with(kSizesKey)) {
      for (const std::string_view size : split(key.substr(kSizesKey.size()), '/')) {
        if (const int64_t parsed = parse_int(size).value_or(-1); parsed >= 0)
          sizes.push_back(parsed);
      }
    }
  }
  if (format != kFormats.end() && allocation_behind(tensor) != nullptr) {
    set_format(tensor, format->number, sizes);
  }
}

}  // namespace

void check_format(int64_t format) { find_format(format); }

bool is_internal(int64_t format) {
  return format != kFormatNd && find_format(format).padding != Padding::kBase;
}

bool is_fractal_nz(int64_t format) { return find_format(format).padding == Padding::kMatrix; }

int64_t format_of(const at::Tensor& tensor) {
  const Allocation* allocation = allocation_behind(tensor);
  return allocation != nullptr ? allocation->format : default_format(tensor.dim());
}

void set_format(const at::Tensor& tensor, int64_t format, c10::IntArrayRef sizes) {
  const Format& chosen = find_format(format);
  if (allocation_behind(tensor) == nullptr) {
    fail(ErrorCode::kNotSupported, "cannot set the format of memory that npu did not allocate");
  }
  const size_t bytes = at::detail::computeStorageNbytesContiguous(
      padded_sizes(chosen, sizes, tensor.itemsize()), tensor.itemsize());
  if (is_internal(format) && bytes > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), bytes);
  }
  Allocation& allocation = *allocation_behind(tensor);
  allocation.format = chosen.number;
  allocation.base_sizes = sizes.vec();
}

void carry_format_with_storage(const at::Tensor& dst, const at::Tensor& src) {
  const auto whole = [](const at::Tensor& tensor) {
    const bool is_bytes = tensor.scalar_type() == at::kByte && tensor.dim() == 1;
    return is_bytes && tensor.nbytes() == tensor.storage().nbytes() ? allocation_behind(tensor)
                                                                    : nullptr;
  };
  Allocation* to = whole(dst);
  const Allocation* from = whole(src);
  if (to == nullptr || from == nullptr || dst.numel() != src.numel()) return;
  to->format = from->format;
  to->base_sizes = from->base_sizes;
}

void register_format_metadata() {
  torch::jit::TensorBackendMetaRegistry(c10::kPrivateUse1, &save_format, &load_format);
}

}  // namespace anynpu::backend
