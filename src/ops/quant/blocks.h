#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"
#include "ops/quant/codec.h"

// Kernels between floats, and codes that share a scale with the rest of their block.
namespace anynpu::ops {

inline constexpr int64_t kMxBlock = 32;
inline constexpr int64_t kOuterBlock = 512;  // Of two-level MX.

// Matrices, cut into strips of rows and those into blocks. Blocks at the edges may be smaller, and
// `strips` and `across` may count empty ones beyond them, whose scales are 0.
struct Blocks {
  int64_t matrices = 1;
  int64_t rows = 1;
  int64_t columns = 0;
  int64_t height = 1;
  int64_t width = 1;
  int64_t strips = 1;  // Of a matrix.
  int64_t across = 0;  // Blocks of a strip.
  // No strip crosses the end of a group of rows. The last group also takes any rows beyond its end.
  int64_t groups = 0;
  const int32_t* group_ends = nullptr;

  struct Strip {
    int64_t index;  // These two count through all matrices.
    int64_t first_row;
    int64_t rows;
  };

  ANYNPU_HOST_DEVICE Strip strip(int64_t index) const {
    if (height == 1) return {index, index, 1};
    const int64_t matrix = matrices == 1 ? 0 : index / strips, within = index - matrix * strips;
    const int64_t group = last_group([&](int64_t g) { return first_strip(g) <= within; });
    const int64_t first = first_row(group) + (within - first_strip(group)) * height;
    const int64_t left = (group + 1 < groups ? group_ends[group] : rows) - first;
    return {index, matrix * rows + first, left < 0 ? 0 : (left < height ? left : height)};
  }

  // Within its matrix.
  ANYNPU_HOST_DEVICE int64_t strip_of(int64_t row) const {
    const int64_t group = last_group([&](int64_t g) { return first_row(g) <= row; });
    return first_strip(group) + (height == 1 ? row : (row - first_row(group)) / height);
  }

 private:
  ANYNPU_HOST_DEVICE int64_t first_row(int64_t group) const {
    return group == 0 ? 0 : group_ends[group - 1];
  }
  // Strips go in pairs, and each group may leave one pair partly empty.
  ANYNPU_HOST_DEVICE int64_t first_strip(int64_t group) const {
    return 2 * (first_row(group) / (2 * kMxBlock) + group);
  }
  template <class Reached>
  ANYNPU_HOST_DEVICE int64_t last_group(const Reached& reached) const {
    int64_t low = 0;
    for (int64_t high = groups - 1; low < high;) {
      const int64_t middle = (low + high + 1) / 2;
      if (reached(middle)) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// How the largest size in an MX block gives its scale. Infinity and NaN give NaN.
struct MxRule {
  int32_t offset = 0;  // Added to the size's bits, it leaves the code in their exponent.

  // 2^(floor(log2(size)) - floor(log2(largest))), as the specification has it.
  static constexpr MxRule rounding_down(float largest) {
    return {0x3F800000 - (std::bit_cast<int32_t>(largest) & 0x7F800000)};
  }
  // 2^ceil(log2(size / largest)), so that nothing saturates.
  static constexpr MxRule rounding_up(float largest) {
    return {0x3FFFFFFF - std::bit_cast<int32_t>(largest)};
  }

  ANYNPU_HOST_DEVICE uint32_t operator()(float peak) const {
    const auto size = bit_cast<uint32_t>(peak) & 0x7FFFFFFF;
    if (size >= 0x7F800000) return kNanScale;
    const int32_t code = (static_cast<int32_t>(size) + offset) >> 23;
    return code < 0 ? 0 : (code > 254 ? 254 : code);
  }
};

// y = x / scale, as codes.
struct BlockQuant {
  static constexpr std::string_view kName = "BlockQuant";

  enum class Scale : uint8_t {
    kMx,     // To row_scales, column_scales or both.
    kRatio,  // The block's largest size over `target`, to `scales`.
    kGiven,  // One for all, read from `scales`; 1 if that is null.
  };

  Blocks blocks;
  Codec codec;
  Scale scale = Scale::kMx;
  MxRule rule;
  float target = 0;
  DType dtype = DType::kFloat32;
  const void* x = nullptr;
  uint8_t* y = nullptr;
  float* scales = nullptr;           // [matrices, strips, across]
  uint8_t* row_scales = nullptr;     // [matrices, rows, across]
  uint8_t* column_scales = nullptr;  // [matrices, strips / 2, columns, 2]
  // If set, each kOuterBlock values of a row are first divided by their kRatio scale, and rounded
  // to `dtype`. On the GPU, rows must then be aligned to 16 bytes.
  float* outer_scales = nullptr;

  ANYNPU_HOST_DEVICE int64_t outer_across() const {
    return (blocks.columns + kOuterBlock - 1) / kOuterBlock;
  }
  ANYNPU_HOST_DEVICE uint8_t& column_scale(int64_t strip, int64_t column) const {
    return column_scales[((strip >> 1) * blocks.columns + column) * 2 + (strip & 1)];
  }

  // Writes a block's scale. Returns what its values are multiplied by for kMx, or else divided by.
  ANYNPU_HOST_DEVICE float settle(const Blocks::Strip& strip, int64_t block, float peak) const {
    if (scale == Scale::kGiven) return scales != nullptr ? *scales : 1;
    if (scale == Scale::kRatio) return scales[strip.index * blocks.across + block] = peak / target;
    const auto code = static_cast<uint8_t>(rule(peak));
    for (int64_t i = 0; row_scales != nullptr && i < strip.rows; ++i) {
      row_scales[(strip.first_row + i) * blocks.across + block] = code;
    }
    for (int64_t i = 0; column_scales != nullptr && i < blocks.width; ++i) {
      const int64_t column = block * blocks.width + i;
      if (column < blocks.columns) column_scale(strip.index, column) = code;
    }
    return inverse_of_scale(code);
  }
};

// The same x in MX blocks along its rows, and along its columns.
struct DualAxisQuant {
  static constexpr std::string_view kName = "DualAxisQuant";

  BlockQuant along_rows;
  BlockQuant along_columns;
};

// y = codes * scale.
struct Dequantize {
  static constexpr std::string_view kName = "Dequantize";

  Blocks blocks;
  Codec codec;
  const uint8_t* codes = nullptr;
  // [matrices, strips, across]. At most one is set.
  const uint8_t* mx_scales = nullptr;
  const float* scales = nullptr;
  DType dtype = DType::kFloat32;
  void* y = nullptr;

  // For a row, counted through all matrices: where its scales begin.
  ANYNPU_HOST_DEVICE int64_t first_scale(int64_t row) const {
    const int64_t matrix = blocks.matrices == 1 ? 0 : row / blocks.rows;
    return (matrix * blocks.strips + blocks.strip_of(row - matrix * blocks.rows)) * blocks.across;
  }
  ANYNPU_HOST_DEVICE float scale_at(int64_t index) const {
    if (mx_scales != nullptr) return decode_scale(mx_scales[index]);
    return scales != nullptr ? scales[index] : 1;
  }
  ANYNPU_HOST_DEVICE uint32_t code_at(int64_t element) const {
    const uint32_t byte = codes[codec.byte_of(element)];
    return codec.bits == 8 ? byte : (byte >> (4 * (element & 1))) & 0xF;
  }
  // `hifloat8` holds the float32 bits of each HiFloat8 code.
  ANYNPU_HOST_DEVICE float decode(uint32_t code, const uint32_t* hifloat8) const {
    if (codec.is_minifloat()) return codec.decode_minifloat(code);
    if (codec.dtype == DType::kHiFloat8) return bit_cast<float>(hifloat8[code]);
    return static_cast<int8_t>(code);
  }
};

void run_on_host(const BlockQuant& quant);
void run_on_host(const DualAxisQuant& quant);
ANYNPU_API void run_on_host(const Dequantize& kernel);

}  // namespace anynpu::ops
