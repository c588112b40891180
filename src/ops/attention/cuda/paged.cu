// Attention to a paged cache. Tiles of keys and values stream through shared memory, from where
// they lie. With few rows, as in decoding, a block's warps divide the keys, and blocks divide long
// sequences. The same arguments give the same bits.

#include <algorithm>
#include <climits>

#include "ops/attention/cuda/paged_tiles.cuh"

namespace anynpu::ops::paged {
namespace {

constexpr int kMaxWarps = 8;
constexpr int kStepsAtOnce = kChannelStep / kStepDepth;

// 16 rows of a job, and kColumns of their output.
template <class T, int kColumns>
class Warp {
 public:
  // `shift` moves the band, and the keys end at `end`.
  __device__ Warp(const Parameters& parameters, const Job& job, int shift, int end)
      : attention_(parameters.attention),
        shape_(parameters.shape),
        job_(job),
        key_warp_(uniform(warp_id()) % shape_.key_warps),
        row_(uniform(warp_id()) / shape_.key_warps % shape_.row_warps * kWarpRows),
        column_(uniform(warp_id()) / (shape_.key_warps * shape_.row_warps) * kColumns) {
    for (int half = 0; half < 2; ++half) {
      const int diagonal = job.token_of(row_of(half)) + shift;
      first_[half] = max(diagonal + attention_.low, 0);
      last_[half] = min(diagonal + attention_.high, end - 1);
    }
    out_.clear();
  }

  __device__ __forceinline__ void add_tile(uint32_t queries, uint32_t stage, int first_key) {
    if (row_ >= job_.rows) return;
    for (int key = key_warp_ * kSliceKeys; key < shape_.keys;
         key += shape_.key_warps * kSliceKeys) {
      Accumulator<kSliceKeys> scores = scores_of(queries, stage + key * shape_.key_stride);
      complete(scores, first_key + key + lane_column());
      const attention::RowFactors factors = softmax_.add(scores, std::numbers::log2e_v<float>);
      if (factors.change_any()) factors.apply(out_);
      add_values(scores, stage + shape_.value_offset + key * shape_.value_stride);
    }
  }

  // As part number key_warp of each row.
  __device__ __forceinline__ void write(float* parts) const {
    const int size = attention_.value.size;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + lane_row() + 8 * half;
      float* part = parts + (row * shape_.key_warps + key_warp_) * part_floats(attention_);
      const float sum =
          attention::row_reduce(softmax_.sum[half], [](float a, float b) { return a + b; });
      if (column_ + lane_column() == 0) {
        *reinterpret_cast<float2*>(part + size) = {softmax_.max[half], sum};
      }
#pragma unroll
      for (int i = 2 * half; i < out_.kCount; i += 4) {
        const int column = column_ + out_.column(i) + lane_column();
        if (column < size) {
          *reinterpret_cast<float2*>(part + column) = {out_.values[i], out_.values[i + 1]};
        }
      }
    }
  }

 private:
  __device__ int row_of(int half) const { return min(row_ + lane_row() + 8 * half, job_.rows - 1); }

  __device__ __forceinline__ Accumulator<kSliceKeys> scores_of(uint32_t queries,
                                                               uint32_t keys) const {
    queries += (row_ + lane_id() % 16) * shape_.key_stride + lane_id() / 16 * kPieceBytes;
    keys +=
        (lane_id() / 16 * 8 + lane_id() % 8) * shape_.key_stride + lane_id() / 8 % 2 * kPieceBytes;
    Accumulator<kSliceKeys> sums[2] = {};  // Two, which do not wait for each other.
#pragma unroll 2
    for (int channel = 0; channel < shape_.depth; channel += kChannelStep) {
      uint32_t query[kStepsAtOnce][4], key[kStepsAtOnce][4];
#pragma unroll
      for (int i = 0; i < kStepsAtOnce; ++i) {
        load_matrices(query[i], queries + 2 * (channel + i * kStepDepth));
        load_matrices(key[i], keys + 2 * (channel + i * kStepDepth));
      }
#pragma unroll
      for (int i = 0; i < kStepsAtOnce; ++i) {
        add_product<T>(sums[i % 2].values, query[i], key[i]);
        add_product<T>(sums[i % 2].values + 4, query[i], key[i] + 2);
      }
    }
#pragma unroll
    for (int i = 0; i < sums[0].kCount; ++i) sums[0].values[i] += sums[1].values[i];
    return sums[0];
  }

  // Scales the scores, adds the bias, and hides what is hidden. This lane's start at `first_key`.
  __device__ __forceinline__ void complete(Accumulator<kSliceKeys>& scores, int first_key) const {
    const auto is_in_band = [&](int i) {
      const int key = first_key + scores.column(i);
      return key >= first_[scores.half(i)] && key <= last_[scores.half(i)];
    };
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      scores.values[i] = is_in_band(i) ? scores.values[i] * attention_.scale : -INFINITY;
    }
    const PagedAttention::Scores &bias = attention_.bias, &hidden = attention_.hidden;
    if (bias.data == nullptr && hidden.data == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = job_.head_of(row_of(half)), token = job_.token_of(row_of(half));
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) {
        if (scores.half(i) != half || !is_in_band(i)) continue;
        const auto place = [&](const PagedAttention::Scores& in) {
          return job_.number * in.strides[0] + head * in.strides[1] + token * in.strides[2] +
                 (first_key + scores.column(i)) * in.strides[3];
        };
        if (bias.data != nullptr) {
          scores.values[i] += static_cast<float>(static_cast<const T*>(bias.data)[place(bias)]);
        }
        if (hidden.data != nullptr &&
            static_cast<const uint8_t*>(hidden.data)[place(hidden)] != 0) {
          scores.values[i] = -INFINITY;
        }
      }
    }
  }

  __device__ __forceinline__ void add_values(const Accumulator<kSliceKeys>& scores,
                                             uint32_t values) {
    uint32_t weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = rounded_pair<T>(scores.values[2 * i], scores.values[2 * i + 1]);
    }
    values += lane_id() % 16 * shape_.value_stride + lane_id() / 16 * kPieceBytes + 2 * column_;
#pragma unroll
    for (int column = 0; column < kColumns; column += kChannelStep) {
      if (column_ + column >= attention_.value.size) break;
      uint32_t value[kStepsAtOnce][4];
#pragma unroll
      for (int i = 0; i < kStepsAtOnce; ++i)
        load_transposed(value[i], values + 2 * (column + 16 * i));
#pragma unroll
      for (int i = 0; i < 2 * kStepsAtOnce; ++i) {
        add_product<T>(out_.values + column / 2 + 4 * i, weights, value[i / 2] + i % 2 * 2);
      }
    }
  }

  const PagedAttention& attention_;
  const Shape& shape_;
  const Job& job_;
  int key_warp_, row_, column_;
  int first_[2], last_[2];  // The keys that this lane's two rows see.
  attention::Softmax softmax_;
  Accumulator<kColumns> out_;
};

__device__ int keys_of(const PagedAttention& attention, const Job& job) {
  if (attention.lengths == nullptr) return job.sequence.keys;
  const int keys = attention.lengths[job.number];
  if (keys >= 0 && keys <= job.sequence.keys) return keys;
  if (threadIdx.x == 0) attention.report_length(keys, job.sequence.keys);
  return 0;
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    attend_to_pages(const __grid_constant__ Parameters parameters) {
  extern __shared__ uint4 paged_memory[];
  const PagedAttention& attention = parameters.attention;
  const Shape& shape = parameters.shape;
  const Job job(parameters);
  await_earlier_kernels();
  admit_next_kernel();

  const int keys = uniform(keys_of(attention, job));
  const int shift = attention.band_ends_at_last_key ? keys - job.sequence.rows : 0;
  const int first =
      min(max(job.token_of(0) + shift + attention.low, 0), keys) / kSliceKeys * kSliceKeys;
  const int after = min(job.token_of(job.rows - 1) + shift + attention.high + 1, keys);
  const int part_tiles =
      (max(after - first, 0) + job.parts * shape.keys - 1) / (job.parts * shape.keys);
  const int begin = first + job.part * part_tiles * shape.keys;
  const int end = min(begin + part_tiles * shape.keys, after);

  char* const queries = reinterpret_cast<char*>(paged_memory);
  const auto stage_at = [&](int stage) {
    return queries + shape.rows() * shape.key_stride + stage * shape.stage_bytes;
  };
  Loader<T> loader(parameters, job, begin, end, queries + shape.tiles_end());
  Warp<T, kColumns> warp(parameters, job, shift, end);
  loader.start_queries(queries);
  // Each turn starts the copies of one tile, and multiplies one that is `ahead` keys before it.
  const int ahead = (shape.stages - 1) * shape.keys;
  for (int key = begin - ahead, filled = 0; key < end; key += shape.keys) {
    const int next = filled + 1 == shape.stages ? 0 : filled + 1;
    if (key >= begin) {
      shape.stages == 2 ? await_copies<0>() : await_copies<1>();
      loader.finish_tile(key, stage_at(next));
    }
    if (key + ahead < end) loader.start_tile(key + ahead, stage_at(filled));
    end_batch_of_copies();
    if (key >= begin) warp.add_tile(shared_address(queries), shared_address(stage_at(next)), key);
    filled = next;
  }
  end_batch_of_copies();
  await_copies<0>();
  __syncthreads();

  auto* const parts = reinterpret_cast<float*>(paged_memory);
  warp.write(parts);
  __syncthreads();
  merge_parts(attention, parts, job.rows, shape.key_warps, warp_id(), warp_count(),
              [&](int row, int column, const Partial& total) {
                if (job.parts == 1) return total.finish<T>(attention, job, row, column);
                const int64_t place = job.first_part + row * job.parts + job.part;
                total.write(attention.parts + place * part_floats(attention), column,
                            attention.value.size);
              });
  loader.report();
}

// The blocks of a tile's parts share its rows.
template <class T>
__global__ void merge_pages(const __grid_constant__ Parameters parameters) {
  const PagedAttention& attention = parameters.attention;
  const Job job(parameters);
  await_earlier_kernels();
  admit_next_kernel();
  if (job.parts == 1) return;
  merge_parts(attention, attention.parts + job.first_part * part_floats(attention), job.rows,
              job.parts, job.part * warp_count() + warp_id(), job.parts * warp_count(),
              [&](int row, int column, const Partial& total) {
                total.finish<T>(attention, job, row, column);
              });
}

bool values_are_in_keys(const PagedAttention& attention) {
  const PagedAttention::Cache &key = attention.key, &value = attention.value;
  return key.data == value.data && key.dtype == attention.dtype && value.dtype == key.dtype &&
         value.size <= key.size && key.run == value.run && key.block_stride == value.block_stride &&
         key.head_stride == value.head_stride && key.token_stride == value.token_stride &&
         key.run_stride == value.run_stride;
}

int shared_bytes(const PagedAttention& attention, const Shape& shape) {
  const int factors =
      has_codes(attention) ? (attention.key.size + attention.value.size) * sizeof(float2) : 0;
  return std::max<int>(shape.tiles_end() + factors,
                       shape.rows() * shape.key_warps * part_floats(attention) * sizeof(float));
}

// The largest tiles that fit, for sequences of up to `rows` stacked rows.
Shape choose_shape(const PagedAttention& attention, int64_t rows, int warp_columns) {
  constexpr int kMostKeys = 4 * kSliceKeys;
  const auto padded = [](int size) {
    return (size + kChannelStep - 1) / kChannelStep * kChannelStep;
  };
  // An odd number of pieces spreads eight rows over all banks.
  const auto stride_for = [&](int size) { return 2 * padded(size) + kPieceBytes; };
  const bool is_shared = values_are_in_keys(attention);
  Shape shape{.row_warps = rows <= kWarpRows       ? 1
                           : rows <= 2 * kWarpRows ? 2
                                                   : 4,
              .value_warps = static_cast<int>(ceil_div(attention.value.size, warp_columns)),
              .keys = kMostKeys,
              .stages = attention.value.size > warp_columns ? 2 : 3,
              .depth = padded(attention.query.size),
              .key_stride = stride_for(attention.query.size),
              .value_stride = stride_for(is_shared ? attention.query.size : attention.value.size)};
  const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  while (true) {
    shape.key_warps = std::min(kMostKeys / kSliceKeys / shape.row_warps, shape.keys / kSliceKeys);
    shape.value_offset = is_shared ? 0 : shape.keys * shape.key_stride;
    shape.stage_bytes = shape.value_offset + shape.keys * shape.value_stride;
    // Blocks of few warps need a second one beside them.
    const bool is_narrow = shape.value_warps == 1 && shape.keys == kMostKeys && shape.row_warps > 1;
    if (shared_bytes(attention, shape) <= (is_narrow ? room / 2 : room)) return shape;
    if (shape.keys > kSliceKeys) {
      shape.keys /= 2;
    } else if (shape.row_warps > 1) {
      shape.row_warps /= 2;
    } else if (--shape.stages < 2) {
      fail(ErrorCode::kNotSupported, "this GPU has too little shared memory for paged attention");
    }
  }
}

template <class T, int kColumns>
void launch_as(const PagedAttention& attention, cudaStream_t stream) {
  Parameters parameters{.attention = attention,
                        .group = attention.query.heads / attention.kv_heads};
  int64_t tallest = 0, jobs = 0, part_rows = 0;
  for (int i = 0; i < attention.sequence_count; ++i) {
    tallest = std::max<int64_t>(tallest, attention.sequences[i].rows);
  }
  const Shape shape = parameters.shape =
      choose_shape(attention, tallest * parameters.group, kColumns);
  std::ranges::fill(parameters.first_job, INT_MAX);
  for (int i = 0; i < attention.sequence_count; ++i) {
    const int64_t rows = int64_t{attention.sequences[i].rows} * parameters.group;
    const int parts = parts_of(attention, attention.sequences[i]);
    parameters.first_job[i] = static_cast<int>(jobs);
    parameters.first_part[i] = static_cast<int>(part_rows);
    jobs += ceil_div(rows, shape.rows()) * attention.kv_heads * parts;
    if (parts > 1) part_rows += rows * attention.kv_heads * parts;
  }

  const size_t bytes = shared_bytes(attention, shape);
  allow_shared_bytes(attend_to_pages<T, kColumns>,
                     device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
  launch_grid(attend_to_pages<T, kColumns>, {jobs, shape.warps() * kWarpSize, bytes}, stream,
              parameters);
  if (part_rows > 0) launch_grid(merge_pages<T>, {jobs, 4 * kWarpSize}, stream, parameters);
}

void launch_paged(const PagedAttention& attention, cudaStream_t stream) {
  dispatch_half(attention.dtype, [&]<class T> {
    if (attention.value.size <= 128) return launch_as<T, 128>(attention, stream);
    launch_as<T, 256>(attention, stream);
  });
}

ANYNPU_CUDA_KERNEL(PagedAttention, launch_paged);

}  // namespace
}  // namespace anynpu::ops::paged
