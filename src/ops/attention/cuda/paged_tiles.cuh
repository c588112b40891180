#pragma once

#include <cuda_fp8.h>

#include <utility>

#include "ops/attention/cuda/paged_jobs.cuh"

// Brings a block's queries, keys and values to shared memory. Eight lanes share a row, and a piece
// is eight of its channels.
namespace anynpu::ops::paged {

inline constexpr int kPieceChannels = 8;
inline constexpr int kRowLanes = kChannelStep / kPieceChannels;
inline constexpr int kRowsAtOnce = kWarpSize / kRowLanes;

constexpr bool has_codes(const PagedAttention& attention) {
  return attention.key.dtype != attention.dtype || attention.value.dtype != attention.dtype;
}

template <class T>
class Loader {
 public:
  // The keys run from `begin`, a multiple of kSliceKeys, to `end`.
  __device__ Loader(const Parameters& parameters, const Job& job, int begin, int end, char* factors)
      : attention_(parameters.attention),
        shape_(parameters.shape),
        job_(job),
        table_(attention_.table + job.number * attention_.table_stride),
        end_(end),
        factors_(reinterpret_cast<float2*>(factors)) {
    const int slices = shape_.keys / kSliceKeys, warp = uniform(warp_id());
    slice_row_ = warp % slices * kSliceKeys;
    slice_channel_ = warp / slices * kChannelStep + first_channel();
    slice_step_ = shape_.warps() / slices * kChannelStep;
    if (begin < end) next_ = look_up(begin + slice_row_);
    if (has_codes(attention_)) read_channel_factors();
  }

  __device__ void start_queries(char* tile) const {
    for (int row = first_row(); row < shape_.rows(); row += row_step()) {
      const T* source = job_.row_in<T>(attention_.query, min(row, job_.rows - 1));
      for (int channel = first_channel(); channel < shape_.depth; channel += kChannelStep) {
        const bool exists = channel < attention_.query.size;
        start_copy(shared_address(tile + row * shape_.key_stride + 2 * channel),
                   source + (exists ? channel : 0), exists);
      }
    }
  }

  // For the tiles in turn.
  __device__ __forceinline__ void start_tile(int first_key, char* stage) {
    if (attention_.block_size % kSliceKeys == 0) {
      // A warp takes a slice, which lies in one block.
      Place place = next_;
      const int row = lane_id() / kRowLanes;
      place.slot += row;
      next_ = look_up(first_key + shape_.keys + slice_row_);
      start_rows<kSliceKeys / kRowsAtOnce>(place, first_key, slice_row_ + row, slice_channel_,
                                           slice_step_, stage);
      return;
    }
#pragma unroll 1
    for (int row = first_row(); row < shape_.keys; row += row_step()) {
      start_rows<1>(look_up(first_key + row), first_key, row, first_channel(), kChannelStep, stage);
    }
  }

  // By the whole block, once each thread's copies have landed.
  __device__ void finish_tile(int first_key, char* stage) const {
    __syncthreads();
    if (!has_codes(attention_)) return;
#pragma unroll 1
    for (int operand = 0; operand < 2; ++operand) {
      const PagedAttention::Cache& cache = operand == 0 ? attention_.key : attention_.value;
      if (!is_coded(cache)) continue;
      decode(cache, factors_ + operand * attention_.key.size, first_key,
             stage + operand * shape_.value_offset,
             operand == 0 ? shape_.key_stride : shape_.value_stride);
    }
    __syncthreads();
  }

  __device__ void report() const {
    if (stray_ != 0) attention_.report_block(stray_, attention_.blocks);
  }

 private:
  struct Place {
    int block, slot;
  };

  static __device__ int first_row() { return static_cast<int>(threadIdx.x / kRowLanes); }
  static __device__ int row_step() { return static_cast<int>(blockDim.x / kRowLanes); }
  static __device__ int first_channel() { return lane_id() % kRowLanes * kPieceChannels; }
  __device__ bool is_coded(const PagedAttention::Cache& cache) const {
    return cache.dtype != attention_.dtype;
  }

  __device__ Place look_up(int key) const {
    const auto own = static_cast<uint32_t>(min(key, end_ - 1));
    const uint32_t page = own / attention_.block_size;
    return {__ldg(table_ + page), static_cast<int>(own - page * attention_.block_size)};
  }

  // Some channels of kCount rows, which are kRowsAtOnce apart.
  template <int kCount>
  __device__ __forceinline__ void start_rows(Place place, int first_key, int row, int channel,
                                             int step, char* stage) {
    int rows_left = end_ - first_key - row;
    if (place.block < 0 || place.block >= attention_.blocks) {
      stray_ = std::exchange(place.block, 0);
      rows_left = 0;
    }
    const auto start = [&](const PagedAttention::Cache& cache, int offset, int stride, int width) {
      const int64_t first = place.block * cache.block_stride + job_.kv_head * cache.head_stride +
                            place.slot * cache.token_stride;
      const uint32_t target = shared_address(stage) + offset + row * stride;
      const int bytes = is_coded(cache) ? 1 : 2;
      const int64_t row_bytes = kRowsAtOnce * bytes * cache.token_stride;
#pragma unroll 1
      for (int own = channel; own < width; own += step) {
        const int64_t within =
            cache.run == 0
                ? own
                : (own & (cache.run - 1)) + (own >> (__ffs(cache.run) - 1)) * cache.run_stride;
        const char* source = static_cast<const char*>(cache.data) + (first + within) * bytes;
        const auto each_row = [&](const auto& fill) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            fill(target + i * kRowsAtOnce * stride + 2 * own, source + i * row_bytes,
                 i * kRowsAtOnce < rows_left);
          }
        };
        // Codes go to the start of their piece, and zeros follow the last channel.
        if (own >= cache.size) {
          each_row([](uint32_t piece, const char*, bool) {
            *static_cast<uint4*>(__cvta_shared_to_generic(piece)) = {};
          });
        } else if (bytes == 1) {
          each_row([](auto... copy) { start_copy<kPieceChannels>(copy...); });
        } else {
          each_row([](auto... copy) { start_copy(copy...); });
        }
      }
    };
    const int size = attention_.key.size;
    const bool has_rope = attention_.key_rope.data != nullptr;
    start(attention_.key, 0, shape_.key_stride, has_rope ? size : shape_.depth);
    if (has_rope) start(attention_.key_rope, 2 * size, shape_.key_stride, shape_.depth - size);
    if (shape_.value_offset != 0)
      start(attention_.value, shape_.value_offset, shape_.value_stride, attention_.value.size);
  }

  // Its value if it goes by token, or by channel, as is asked, and else `otherwise`.
  __device__ float read(const PagedAttention::Parameter& parameter, bool by_token, int index,
                        float otherwise) const {
    if (!parameter.values || by_token != (parameter.token_stride != 0)) return otherwise;
    return parameter
        .values[job_.number * parameter.sequence_stride + job_.kv_head * parameter.head_stride +
                index * (by_token ? parameter.token_stride : parameter.channel_stride)];
  }

  __device__ void read_channel_factors() const {
    const int keys = attention_.key.size;
    for (int i = threadIdx.x; i < keys + attention_.value.size; i += blockDim.x) {
      const PagedAttention::Cache& cache = i < keys ? attention_.key : attention_.value;
      const int channel = i < keys ? i : i - keys;
      factors_[i] = {read(cache.scale, false, channel, 1), read(cache.offset, false, channel, 0)};
    }
  }

  static __device__ float2 values_of(uint32_t codes, int pair, DType dtype) {
    if (dtype != DType::kInt8) {
      return __half22float2(
          __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(codes >> 16 * pair), __NV_E4M3));
    }
    // From 2^23 on, a float's low bits count whole numbers.
    const auto value = [&](int byte) {
      return bit_cast<float>(__byte_perm(codes ^ 0x80808080, 0x4B000000, 0x7440 + byte)) -
             (0x1p23F + 128);
    };
    return {value(2 * pair), value(2 * pair + 1)};
  }

  __device__ void decode(const PagedAttention::Cache& cache, const float2* factors, int first_key,
                         char* tile, int stride) const {
    const bool by_token = cache.scale.token_stride != 0 || cache.offset.token_stride != 0;
    for (int channel = first_channel(); channel < cache.size; channel += kChannelStep) {
      float2 by_channel[kPieceChannels];
#pragma unroll
      for (int i = 0; i < kPieceChannels; ++i) by_channel[i] = factors[channel + i];
#pragma unroll 2
      for (int row = first_row(); row < shape_.keys; row += row_step()) {
        void* piece = tile + row * stride + 2 * channel;
        const uint2 codes = *static_cast<const uint2*>(piece);
        const auto write = [&](const auto& factors_of) {
          const auto pair = [&](int i) {
            const float2 values = values_of(i < 2 ? codes.x : codes.y, i % 2, cache.dtype);
            const float2 a = factors_of(2 * i), b = factors_of(2 * i + 1);
            return rounded_pair<T>((values.x + a.y) * a.x, (values.y + b.y) * b.x);
          };
          *static_cast<uint4*>(piece) = {pair(0), pair(1), pair(2), pair(3)};
        };
        if (!by_token) {
          write([&](int i) { return by_channel[i]; });
          continue;
        }
        const int key = min(first_key + row, end_ - 1);
        const float scale = read(cache.scale, true, key, 1),
                    offset = read(cache.offset, true, key, 0);
        write([&](int i) { return float2{by_channel[i].x * scale, by_channel[i].y + offset}; });
      }
    }
  }

  const PagedAttention& attention_;
  const Shape& shape_;
  const Job& job_;
  const int32_t* table_;
  int end_;
  float2* factors_;  // Each channel's scale and offset.
  int slice_row_, slice_channel_, slice_step_;
  Place next_{};   // Of this warp's slice of the next tile.
  int stray_ = 0;  // A block that does not exist. There is always a block 0.
};

}  // namespace anynpu::ops::paged
