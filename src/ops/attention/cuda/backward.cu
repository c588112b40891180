// Attention's backward pass on Hopper, for the masks, biases and dropout that libraries lack.

#include "ops/attention/cuda/backward_tiles.cuh"
#include "ops/attention/cuda/store.cuh"

namespace anynpu::ops::attention::backward {
namespace {

// A warpgroup that sums the gradients of 64 of its block's rows.
template <class T, int kSize, bool kByKeys>
class Consumer {
 public:
  __device__ Consumer(const AttentionBackward& backward, Shared<kSize>& shared, int warp)
      : backward_(backward),
        attention_(backward.forward),
        shared_(shared),
        warp_(warp),
        job_(attention_) {}

  __device__ __forceinline__ void run() {
    terms().start_bias(query(), key());
    if constexpr (!kByKeys) read_own_numbers();
    TermBits bits = terms().bits_of(query(), key());
    input_grad_.clear();
    value_grad_.clear();
    shared_.rows_are_in.wait(0);

#pragma unroll 1
    for (uint32_t turn = 0; __any_sync(kAllLanes, turn < job_.steps); ++turn) {
      shared_.steps.await(turn);
      const auto& columns = shared_.columns[shared_.steps.stage(turn)];
      const int first_row = warp_ / hopper::kGroupWarps * hopper::kGroupRows;
      TermScores weights, grads;
      hopper::start_product_transposed<T>(weights, shared_.rows[0], first_row, columns[0]);
      hopper::start_product_transposed<T>(grads, shared_.rows[1], first_row, columns[1]);

      hopper::finish_product<1>(weights);
      terms().complete(weights, bits);
      const Sides<kByKeys> sides = this->sides();
      const int corner = row() - job_.column;
      hide(weights, sides.low + corner, sides.high + corner, sides.columns - job_.column);
#pragma unroll
      for (int i = 0; i < weights.kCount; ++i)
        weights.values[i] = numbers_of(turn, i).weight_of(weights.values[i]);

      hopper::finish_product<0>(grads);
      differentiate(turn, bits, weights, grads);
      if (!kByKeys && backward_.bias_grad != nullptr) add_bias_grad(grads);
      hopper::RegisterTile<kColumns> rounded_weights, rounded_grads;
      rounded_grads.round_from<T>(grads);
      if constexpr (kByKeys) {
        rounded_weights.round_from<T>(weights);
        rounded_grads.pin();
        hopper::start_adding_product<T>(value_grad_, rounded_weights, columns[1]);
      }
      hopper::start_adding_product<T>(input_grad_, rounded_grads, columns[0]);

      job_.advance();
      if (turn + 1 < job_.steps) {
        terms().start_bias(query(), key());
        bits = terms().bits_of(query(), key());
      }
      hopper::finish_product<0>(input_grad_);
      if constexpr (kByKeys) value_grad_.pin();
      __syncwarp();
      shared_.steps.release(turn);
    }
    store(input_grad_, attention_.scale, kByKeys ? backward_.key_grad : backward_.query_grad);
    if constexpr (kByKeys) {
      store(value_grad_, attention_.kept_scale != 0 ? attention_.kept_scale : 1,
            backward_.value_grad);
    }
  }

 private:
  __device__ const AttentionForward::Segment& segment() const {
    return attention_.segments[job_.segment];
  }
  __device__ Sides<kByKeys> sides() const { return {attention_, segment()}; }
  __device__ Terms<T, kByKeys> terms() const {
    return {attention_, segment(), job_.item, job_.query_head(), shared_.bias[warp_]};
  }

  // The corner of the warp's tile.
  __device__ int row() const { return job_.row + warp_ * kWarpRows; }
  __device__ int query() const { return kByKeys ? job_.column : row(); }
  __device__ int key() const { return kByKeys ? row() : job_.column; }
  __device__ int own_row(int half) const { return row() + lane_row() + 8 * half; }

  __device__ const QueryNumbers& numbers_of(uint32_t turn, int i) const {
    if constexpr (!kByKeys)
      return own_numbers_[TermScores::half(i)];
    else
      return shared_.numbers[shared_.steps.stage(turn)][lane_column() + TermScores::column(i)];
  }

  // This also leaves each query's delta for the second pass.
  __device__ __forceinline__ void read_own_numbers() {
    constexpr int kValues = kPieceBytes / sizeof(T);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = min(own_row(half), segment().rows - 1), token = segment().first_row + query;
      const T* out = attention_.out.token<T>(job_.item, job_.head, token);
      const T* grad = backward_.out_grad.token<T>(job_.item, job_.head, token);
      float delta = 0;
#pragma unroll
      for (int first = 0; first < kSize; first += 4 * kValues) {
        const int column = first + lane_id() % 4 * kValues;
        if (column >= attention_.out.size) break;
        const auto piece_of = [&](const T* row) {
          return bit_cast<std::array<T, kValues>>(
              __ldg(reinterpret_cast<const uint4*>(row + column)));
        };
        const auto a = piece_of(out), b = piece_of(grad);
#pragma unroll
        for (int i = 0; i < kValues; ++i)
          delta = fmaf(static_cast<float>(a[i]), static_cast<float>(b[i]), delta);
      }
      delta = row_reduce(delta, [](float a, float b) { return a + b; });
      const int64_t place = job_.place_of(attention_, query);
      own_numbers_[half] = numbers_at(attention_, place, delta);
      if (lane_column() == 0 && query == own_row(half)) backward_.delta[place] = delta;
    }
  }

  // From the weights' gradients to the scores'. Dropped weights become zero.
  __device__ __forceinline__ void differentiate(uint32_t turn, const TermBits& bits,
                                                TermScores& weights, TermScores& grads) const {
    const bool drops = attention_.kept_scale != 0;
    const float kept_scale = drops ? attention_.kept_scale : 1;
    if (drops) drop<kByKeys>(grads, bits);
#pragma unroll
    for (int i = 0; i < grads.kCount; ++i) {
      grads.values[i] =
          weights.values[i] * fmaf(grads.values[i], kept_scale, -numbers_of(turn, i).delta);
    }
    if (kByKeys && drops) drop<kByKeys>(weights, bits);
  }

  __device__ __forceinline__ void add_bias_grad(const TermScores& grads) const {
    const int first = job_.column + lane_column();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_row(half) >= segment().rows) continue;
      float* target =
          backward_.bias_grad + terms().place(backward_.bias_grad_strides, own_row(half), first);
#pragma unroll
      for (int i = 0; i < grads.kCount; ++i) {
        if (grads.half(i) != half || first + grads.column(i) >= segment().keys) continue;
        atomicAdd(target + grads.column(i), grads.values[i] * attention_.bias_scale);
      }
    }
  }

  __device__ __forceinline__ void store(const Accumulator<kSize>& grad, float factor,
                                        const AttentionForward::Heads& to) const {
    const Sides<kByKeys> sides = this->sides();
    store_rows<T>(grad, {factor, factor}, to, job_.item, job_.head, [&](int half) {
      return own_row(half) < sides.rows ? sides.first_row + own_row(half) : -1;
    });
  }

  const AttentionBackward& backward_;
  const AttentionForward& attention_;
  Shared<kSize>& shared_;
  const int warp_;  // Among the consumers.
  Job<kByKeys> job_;
  QueryNumbers own_numbers_[2];
  Accumulator<kSize> input_grad_;  // The queries' or the keys'.
  Accumulator<kSize> value_grad_;
};

template <class T, int kSize, bool kByKeys>
__global__ void __launch_bounds__(kThreads, 1)
    attend_backward(const __grid_constant__ Parameters parameters) {
#if ANYNPU_HAS_WGMMA
  extern __shared__ __align__(hopper::kPanelAlignment) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  if (threadIdx.x == 0) {
    shared.steps.init(kConsumers * hopper::kGroupWarps, 3);  // Two tiles, and the queries' numbers.
    shared.rows_are_in.init(2);
    shared.ragged.init(2);
    hopper::publish_shared_writes();
  }
  __syncthreads();
  await_earlier_kernels();

  const int warp = uniform(warp_id());
  if (warp < hopper::kGroupWarps) {
    hopper::shrink_registers<kProducerRegisters>();
    if (warp == 0) load_job<kByKeys>(parameters, shared);
  } else {
    hopper::grow_registers<kConsumerRegisters>();
    Consumer<T, kSize, kByKeys>(parameters.attention, shared, warp - hopper::kGroupWarps).run();
  }
#endif
}

template <class T, int kSize, bool kByKeys>
void launch_pass(const AttentionBackward& backward, cudaStream_t stream) {
  const AttentionForward& attention = backward.forward;
  allow_shared_bytes(attend_backward<T, kSize, kByKeys>, sizeof(Shared<kSize>));
  const AttentionForward::Heads sides[2][2] = {{attention.query, backward.out_grad},
                                               {attention.key, attention.value}};
  Parameters parameters{.attention = backward};
  for (int i = 0; i < 2; ++i) {
    parameters.rows[i] = map_of(sides[kByKeys][i], attention.items, kRows);
    parameters.columns[i] = map_of(sides[!kByKeys][i], attention.items, kColumns);
  }
  int64_t jobs = 0;
  for (int i = 0; i < attention.segment_count; ++i)
    jobs += jobs_in<kByKeys>(attention, attention.segments[i]);
  launch_grid(attend_backward<T, kSize, kByKeys>, {jobs, kThreads, sizeof(Shared<kSize>)}, stream,
              parameters);
}

void launch_backward(const AttentionBackward& backward, cudaStream_t stream) {
  dispatch_half(backward.forward.dtype, [&]<class T> {
    const auto launch = [&]<int kSize> {
      launch_pass<T, kSize, false>(backward, stream);
      launch_pass<T, kSize, true>(backward, stream);
    };
    if (std::max(backward.forward.key.size, backward.forward.value.size) <= 64) {
      return launch.template operator()<64>();
    }
    launch.template operator()<AttentionForward::kMaxGpuSizeWithTerms>();
  });
}

ANYNPU_CUDA_KERNEL(AttentionBackward, launch_backward);

}  // namespace
}  // namespace anynpu::ops::attention::backward
