#pragma once

#include <numbers>

#include "ops/attention/cuda/softmax.cuh"
#include "ops/attention/cuda/tiles.cuh"

namespace anynpu::ops::attention {

// Swaps `words[i]` of lane j with `words[j]` of lane i, among the four lanes of a row.
__device__ __forceinline__ void transpose_in_row(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_id() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? got : words[i];
      words[i + bit] = upper ? words[i + bit] : got;
    }
  }
}

// A warpgroup that computes 64 rows of each of its block's jobs.
//
// Each step starts two products: the scores of one tile of keys, and the previous tile's weights
// by its values. The softmax of the first overlaps the second, also where one job follows another.
// The warpgroups start their products in turn, so one's softmax also overlaps the other's products.
template <class T, class Shape>
class Consumer {
 public:
  __device__ Consumer(const AttentionForward& attention, Shared<Shape>& shared, int warp)
      : attention_(attention), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    static_assert(kConsumers == 2);
    if (group() == 1) pass_turn();
    take_job();
    start_scores();
    finish_scores<0>();
    next_weights();
    out_.clear();

    // The votes tell ptxas that the loops are uniform, so descriptors stay in uniform registers.
    while (true) {
#pragma unroll 1
      while (__any_sync(kAllLanes, job_.steps > 0)) {
        start_products();
        const RowFactors factors = finish_scores<1>();
        finish_output();
        next_weights();
        if (factors.change_any()) factors.apply(out_);
      }
      if constexpr (!Shape::kQueryInRegisters) shared_.queries.release(job_turn_++);

      const Job done = job_;
      const RowFactors factors = softmax_.finish(attention_.scale);
      store_statistics(done);
      take_job();
      if (__any_sync(kAllLanes, job_.steps == 0)) {
        start_output();
        finish_output();
        return store_output(done, factors);
      }
      start_products();
      finish_scores<1>();
      finish_output();
      next_weights();
      store_output(done, factors);
      out_.clear();
    }
  }

 private:
  __device__ int group() const { return warp_ / hopper::kGroupWarps; }
  __device__ int warp_row() const { return warp_ * hopper::kWarpRows; }

  // Hardware barrier 1 + g is where warpgroup g waits for the other.
  __device__ void await_turn() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group()), "n"(2 * hopper::kGroupThreads) : "memory");
  }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - group()), "n"(2 * hopper::kGroupThreads)
                 : "memory");
  }

  __device__ __forceinline__ void take_job() {
    job_ = await_job(shared_, job_turn_);
    const AttentionForward::Segment& segment = attention_.segments[job_.segment];
    low_ = segment.low + job_.row + warp_row();
    high_ = segment.high + job_.row + warp_row();
    keys_ = segment.keys;
    softmax_ = {};
    if constexpr (Shape::kQueryInRegisters) {
      query_.load(shared_.query, warp_row());
      query_.pin();
      __syncwarp();
      shared_.queries.release(job_turn_++);
    }
  }

  __device__ __forceinline__ void start_scores(bool in_turn = false) {
    shared_.keys.await(turn_);
    if (in_turn) await_turn();
    const auto& keys = shared_.key[shared_.keys.stage(turn_)];
    if constexpr (Shape::kQueryInRegisters) {
      hopper::start_product_transposed<T>(scores_, query_, keys);
    } else {
      hopper::start_product_transposed<T>(scores_, shared_.query, group() * hopper::kGroupRows,
                                          keys);
    }
  }

  __device__ __forceinline__ void start_output() {
    shared_.values.await(turn_ - 1);
    hopper::start_adding_product<T>(out_, weights_, shared_.value[shared_.values.stage(turn_ - 1)]);
  }

  __device__ __forceinline__ void start_products() {
    start_scores(/*in_turn=*/true);
    start_output();
    pass_turn();
  }

  template <int kLater>
  __device__ __forceinline__ RowFactors finish_scores() {
    hopper::finish_product<kLater>(scores_);
    shared_.keys.release(turn_);
    hide(scores_, low_ - job_.key, high_ - job_.key, keys_ - job_.key);
    const RowFactors factors =
        softmax_.add(scores_, attention_.scale * std::numbers::log2e_v<float>);
    scores_.pin();
    return factors;
  }

  __device__ __forceinline__ void finish_output() {
    hopper::finish_product<0>(out_);
    shared_.values.release(turn_ - 1);
  }

  __device__ __forceinline__ void next_weights() {
    weights_.template round_from<T>(scores_);
    job_.key -= Shape::kKeys;
    --job_.steps;
    ++turn_;
  }

  // The token of one of this thread's two rows; -1 beyond the segment.
  __device__ int token_of(const Job& job, int half) const {
    const AttentionForward::Segment& segment = attention_.segments[job.segment];
    const int row = job.row + warp_row() + hopper::lane_row() + 8 * half;
    return row < segment.rows ? segment.first_row + row : -1;
  }

  __device__ __forceinline__ void store_statistics(const Job& job) const {
    const int64_t head = int64_t{job.item} * attention_.query.heads + job.head;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = token_of(job, half);
      if (token < 0) continue;
      const int64_t row = head * attention_.query.tokens + token;
      const float max = softmax_.max[half], sum = softmax_.sum[half];
      if (attention_.with_copies) {
        const int64_t place = row * AttentionForward::kCopies + hopper::lane_column();
        *reinterpret_cast<float2*>(attention_.max + place) = {max, max};
        *reinterpret_cast<float2*>(attention_.sum + place) = {sum, sum};
      } else if (hopper::lane_column() == 0) {
        attention_.max[row] = max;
        attention_.sum[row] = sum;
      }
    }
  }

  // Each lane collects eight adjacent columns, to store 16 bytes at a time.
  __device__ __forceinline__ void store_output(const Job& job, const RowFactors& factors) {
    const AttentionForward::Heads& out = attention_.out;
    const int first_column = hopper::lane_column() * 4;
    T* const head = static_cast<T*>(out.data) + job.item * out.item_stride +
                    job.head * out.head_stride + first_column;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = token_of(job, half);
      T* const row = head + token * out.token_stride;
#pragma unroll
      for (int column = 0; column < Shape::kValueSize; column += 32) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = out_.values + column / 2 + 4 * i + 2 * half;
          words[i] =
              hopper::rounded_pair<T>(pair[0] * factors.of[half], pair[1] * factors.of[half]);
        }
        transpose_in_row(words);
        if (token >= 0 && first_column + column < out.size) {
          *reinterpret_cast<uint4*>(row + column) = {words[0], words[1], words[2], words[3]};
        }
      }
    }
  }

  const AttentionForward& attention_;
  Shared<Shape>& shared_;
  const int warp_;  // Among the consumers.
  uint32_t job_turn_ = 0;
  uint32_t turn_ = 0;  // Of the keys. The values are one behind.

  Job job_;                // Its `key` and `steps` count down.
  int low_, high_, keys_;  // The band of the warp's first row, and the end of the segment.
  Softmax softmax_;
  hopper::RegisterTile<Shape::kSize> query_;
  hopper::Accumulator<Shape::kKeys> scores_;
  hopper::RegisterTile<Shape::kKeys> weights_;
  hopper::Accumulator<Shape::kValueSize> out_;
};

}  // namespace anynpu::ops::attention
