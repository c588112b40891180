#pragma once

#include <numbers>

#include "ops/attention/cuda/store.cuh"
#include "ops/attention/cuda/tiles.cuh"

namespace anynpu::ops::attention {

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
      const RowFactors factors = softmax_.finish(late_scale());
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
  __device__ int warp_row() const { return warp_ * kWarpRows; }
  // Terms are added to scores that are scaled already.
  __device__ float late_scale() const { return Shape::kHasTerms ? 1 : attention_.scale; }
  __device__ auto terms() const {
    return Terms<T, false>(attention_, attention_.segments[job_.segment], job_.item, job_.head,
                           shared_.bias[warp_]);
  }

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
    if constexpr (Shape::kHasTerms) {
      if (job_.steps > 0) terms().start_bias(job_.row + warp_row(), job_.key);
    }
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
    TermBits bits;
    const int row = job_.row + warp_row();
    if constexpr (Shape::kHasTerms) bits = terms().bits_of(row, job_.key);
    hopper::finish_product<kLater>(scores_);
    shared_.keys.release(turn_);
    if constexpr (Shape::kHasTerms) {
      terms().complete(scores_, bits);
      if (job_.steps > 1) terms().start_bias(row, job_.key - Shape::kKeys);
    }
    hide(scores_, low_ - job_.key, high_ - job_.key, keys_ - job_.key);
    const RowFactors factors = softmax_.add(scores_, late_scale() * std::numbers::log2e_v<float>);
    if constexpr (Shape::kHasTerms) {
      if (attention_.kept_scale != 0) drop<false>(scores_, bits);
    }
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
    const int row = job.row + warp_row() + lane_row() + 8 * half;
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
        const int64_t place = row * AttentionForward::kCopies + lane_column();
        *reinterpret_cast<float2*>(attention_.max + place) = {max, max};
        *reinterpret_cast<float2*>(attention_.sum + place) = {sum, sum};
      } else if (lane_column() == 0) {
        attention_.max[row] = max;
        attention_.sum[row] = sum;
      }
    }
  }

  __device__ __forceinline__ void store_output(const Job& job, RowFactors factors) {
    if (Shape::kHasTerms && attention_.kept_scale != 0) {
      for (float& factor : factors.of) factor *= attention_.kept_scale;
    }
    store_rows<T>(out_, factors, attention_.out, job.item, job.head,
                  [&](int half) { return token_of(job, half); });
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
  Accumulator<Shape::kKeys> scores_;
  hopper::RegisterTile<Shape::kKeys> weights_;
  Accumulator<Shape::kValueSize> out_;
};

}  // namespace anynpu::ops::attention
