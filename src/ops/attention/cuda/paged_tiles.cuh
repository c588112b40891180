#pragma once

#include <cuda_fp8.h>

#include "ops/attention/cuda/paged_jobs.cuh"

// Brings a block's queries, keys and values to shared memory. Eight lanes share a row, and a piece
// is eight of its channels.
namespace anynpu::ops::paged {

inline constexpr int kPieceChannels = 8;
inline constexpr int kRowLanes = 8;

template <class T>
class Loader {
 public:
  // The keys end at `end`.
  __device__ Loader(const Parameters& parameters, const Job& job, int end)
      : attention_(parameters.attention),
        shape_(parameters.shape),
        job_(job),
        table_(attention_.table + job.number * attention_.table_stride),
        end_(end) {}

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

  __device__ void start_tile(int first_key, char* stage) {
#pragma unroll 2
    for (int row = first_row(); row < shape_.keys; row += row_step()) {
      const auto key = static_cast<uint32_t>(min(first_key + row, end_ - 1));
      const uint32_t page = key / attention_.block_size, slot = key - page * attention_.block_size;
      const int named = __ldg(table_ + page);
      const bool is_block = named >= 0 && named < attention_.blocks;
      if (!is_block) stray_ = named;
      has_stray_ |= !is_block;
      const Token token{is_block ? named : 0, static_cast<int>(slot),
                        is_block && first_key + row < end_};
      const uint32_t keys = shared_address(stage) + row * shape_.key_stride;
      const int size = attention_.key.size;
      const bool has_rope = attention_.key_rope.data != nullptr;
      start_row(attention_.key, token, has_rope ? size : shape_.depth, keys);
      if (has_rope) start_row(attention_.key_rope, token, shape_.depth - size, keys + 2 * size);
      if (shape_.value_offset != 0) {
        start_row(attention_.value, token, attention_.value.size,
                  shared_address(stage) + shape_.value_offset + row * shape_.value_stride);
      }
    }
  }

  // Once this thread's copies have landed.
  __device__ void finish_tile(int first_key, char* stage) const {
#pragma unroll 1
    for (int operand = 0; operand < 2; ++operand) {
      const PagedAttention::Cache& cache = operand == 0 ? attention_.key : attention_.value;
      if (!is_coded(cache)) continue;
      decode(cache, first_key, stage + operand * shape_.value_offset,
             operand == 0 ? shape_.key_stride : shape_.value_stride);
    }
  }

  __device__ void report() const {
    if (has_stray_) attention_.report_block(stray_, attention_.blocks);
  }

 private:
  static constexpr int kChannelStep = kRowLanes * kPieceChannels;

  struct Token {
    int block, slot;
    bool exists;
  };

  static __device__ int first_row() { return static_cast<int>(threadIdx.x / kRowLanes); }
  static __device__ int row_step() { return static_cast<int>(blockDim.x / kRowLanes); }
  static __device__ int first_channel() { return lane_id() % kRowLanes * kPieceChannels; }
  __device__ bool is_coded(const PagedAttention::Cache& cache) const {
    return cache.dtype != attention_.dtype;
  }

  // Fills `width` channels, with zeros after the cache's. Codes go to the start of their piece.
  __device__ __forceinline__ void start_row(const PagedAttention::Cache& cache, const Token& token,
                                            int width, uint32_t target) const {
    const int64_t start = token.block * cache.block_stride + job_.kv_head * cache.head_stride +
                          token.slot * cache.token_stride;
    if (cache.run == 0 && !is_coded(cache) && width == cache.size) {
      const T* source = static_cast<const T*>(cache.data) + start;
#pragma unroll 1
      for (int channel = first_channel(); channel < width; channel += kChannelStep) {
        start_copy(target + 2 * channel, source + channel, token.exists);
      }
      return;
    }
#pragma unroll 1
    for (int channel = first_channel(); channel < width; channel += kChannelStep) {
      const int own = channel < cache.size ? channel : 0, within = own & (cache.run - 1);
      const int64_t place =
          start + within +
          (cache.run == 0 ? 0 : (own >> (__ffs(cache.run) - 1)) * cache.run_stride);
      if (is_coded(cache) && channel < cache.size) {
        start_copy<kPieceChannels>(target + 2 * channel,
                                   static_cast<const char*>(cache.data) + place, token.exists);
      } else {
        start_copy(target + 2 * channel,
                   channel < cache.size ? static_cast<const T*>(cache.data) + place
                                        : attention_.query.data,
                   token.exists && channel < cache.size);
      }
    }
  }

  __device__ void read(const PagedAttention::Parameter& parameter, int key, int channel,
                       float (&values)[kPieceChannels]) const {
    const int64_t first = job_.number * parameter.sequence_stride + key * parameter.token_stride +
                          job_.kv_head * parameter.head_stride + channel * parameter.channel_stride;
    values[0] = parameter.values ? parameter.values[first] : 0;
    const bool varies = parameter.values && parameter.channel_stride != 0;
#pragma unroll
    for (int i = 1; i < kPieceChannels; ++i) {
      values[i] = varies ? parameter.values[first + i * parameter.channel_stride] : values[0];
    }
  }

  __device__ void decode(const PagedAttention::Cache& cache, int first_key, char* tile,
                         int stride) const {
    const bool by_token = cache.scale.token_stride != 0 || cache.offset.token_stride != 0;
    for (int channel = first_channel(); channel < cache.size; channel += kChannelStep) {
      float scales[kPieceChannels], offsets[kPieceChannels];
#pragma unroll 1
      for (int row = first_row(); row < shape_.keys; row += row_step()) {
        if (by_token || row == first_row()) {
          read(cache.scale, min(first_key + row, end_ - 1), channel, scales);
          read(cache.offset, min(first_key + row, end_ - 1), channel, offsets);
        }
        void* piece = tile + row * stride + 2 * channel;
        const uint64_t codes = *static_cast<const uint64_t*>(piece);
        const auto pair = [&](int i) {
          const auto two = static_cast<uint16_t>(codes >> 8 * i);
          const float2 values = cache.dtype == DType::kInt8
                                    ? float2{static_cast<float>(static_cast<int8_t>(two)),
                                             static_cast<float>(static_cast<int8_t>(two >> 8))}
                                    : __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3));
          return rounded_pair<T>((values.x + offsets[i]) * scales[i],
                                 (values.y + offsets[i + 1]) * scales[i + 1]);
        };
        *static_cast<uint4*>(piece) = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
  }

  const PagedAttention& attention_;
  const Shape& shape_;
  const Job& job_;
  const int32_t* table_;
  int end_;
  bool has_stray_ = false;
  int stray_ = 0;
};

}  // namespace anynpu::ops::paged
