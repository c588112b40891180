// Each block reads all of `dst` and looks after a share of the rows. So the sweep needs neither
// scratch memory nor anything from the grid that writes the rows.

#include "ops/moe/cuda/sweep.cuh"

#include <algorithm>

namespace anynpu::ops::moe {
namespace {

constexpr int kThreads = 1024;
constexpr int kMaxShare = 1 << 16;

struct Sweep {
  Slots slots;
  char* out;
  int64_t rows;
  int64_t row_bytes;
};

// By a warp.
__device__ void clear_row(char* row, int64_t bytes) {
  const int64_t head = min(static_cast<int64_t>(-reinterpret_cast<uintptr_t>(row) % 16), bytes);
  const int64_t tail = bytes - (bytes - head) % 16;
  for (int64_t at = head + lane_id() * 16; at < tail; at += kWarpSize * 16) {
    *reinterpret_cast<uint4*>(row + at) = {};
  }
  if (lane_id() < head) row[lane_id()] = 0;
  if (tail + lane_id() < bytes) row[tail + lane_id()] = 0;
}

__global__ void __launch_bounds__(kThreads) sweep_rows(const Sweep sweep, const int share) {
  constexpr int kBatch = 16;
  __shared__ unsigned reached[kMaxShare / 32];
  const Slots& slots = sweep.slots;
  const int64_t first_row = int64_t{blockIdx.x} * share;
  const auto rows = static_cast<int>(min(sweep.rows - first_row, int64_t{share}));
  for (int word = threadIdx.x; word * 32 < rows; word += kThreads) reached[word] = 0;
  await_earlier_kernels();
  admit_next_kernel();
  __syncthreads();

  // Unsigned, so that one comparison tests both bounds. No place is above INT32_MAX.
  const int64_t first_place = min(slots.start + first_row, int64_t{1} << 31);
  const auto places = static_cast<unsigned>(
      max(min(min(slots.rows - first_row, int64_t{rows}), (int64_t{1} << 31) - first_place),
          int64_t{0}));
  const auto end = static_cast<unsigned>(slots.first(slots.tokens));
  for (unsigned slot = slots.first(0) + threadIdx.x; slot < end; slot += kBatch * kThreads) {
    unsigned batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = slots.dst[min(slot + i * kThreads, end - 1)];
#pragma unroll
    for (const unsigned place : batch) {
      const unsigned row = place - static_cast<unsigned>(first_place);
      if (row < places) atomicOr(&reached[row / 32], 1U << row % 32);
    }
  }
  __syncthreads();

  for (int word = warp_id(); word * 32 < rows; word += warp_count()) {
    for (unsigned missed = ~reached[word]; missed != 0;) {
      const int row = word * 32 + pop_lane(missed);
      if (row >= rows) break;
      clear_row(sweep.out + (first_row + row) * sweep.row_bytes, sweep.row_bytes);
    }
  }
}

}  // namespace

Ordering launch_sweep(const Slots& slots, void* out, int64_t rows, int64_t row_bytes,
                      cudaStream_t stream) {
  // What a memset clears while a block reads one slot, and what a block reads while a memset
  // starts.
  constexpr int64_t kBytesPerSlot = 192;
  constexpr int64_t kSlotsPerLaunch = 32768;
  constexpr int64_t kBlocks = 32;
  const int64_t bytes = rows * row_bytes;
  if (bytes == 0) return {};
  if (slots.tokens * slots.topk > bytes / kBytesPerSlot + kSlotsPerLaunch) {
    cuda::check(cudaMemsetAsync(out, 0, bytes, stream), "cudaMemsetAsync");
    return {};
  }
  const int64_t share = std::min<int64_t>(ceil_div(rows, kBlocks), kMaxShare);
  launch_grid(sweep_rows, {ceil_div(rows, share), kThreads}, stream,
              {slots, static_cast<char*>(out), rows, row_bytes}, static_cast<int>(share));
  return {.beside_sweep = true};
}

}  // namespace anynpu::ops::moe
