#pragma once

#include "ops/matmul/cuda/epilogue.cuh"
#include "ops/matmul/cuda/producer.cuh"

namespace anynpu::ops::product {

// A warpgroup that multiplies tiles and writes them.
template <class Operands, class Shape>
class Consumer {
 public:
  __device__ Consumer(Shared<Shape>& shared, int number) : shared_(shared), number_(number) {}

  template <class Job>
  __device__ __forceinline__ void run(const Job& job) {
    constexpr int kStride = kConsumers / Shape::kSharers;
    for (place_ = Shape::kTogether ? 0 : number_;; place_ += kStride) {
      shared_.tiles.await(place_);
      if (uniform(tile().rows) == 0) break;
      compute(job);
    }
    if (thread_in_group() == 0) hopper::await_reads_of_stores();
  }

 private:
  using Values = Sums<typename Operands::Sum, Shape::kRows>;
  using Result = typename Operands::Result;
  using enum GroupedMatmul::Epilogue;
  static constexpr bool kExpands = Operands::kIntegerBits != 0;

  __device__ const Tile& tile() const { return shared_.queue[shared_.tiles.stage(place_)]; }
  __device__ int share() const { return Shape::kTogether ? number_ : 0; }

  __device__ Part part(int panel_columns) const {
    return {number_, tile().row, tile().rows, tile().column + share() * 2 * panel_columns};
  }

  __device__ void release_tile() {
    __syncwarp();
    shared_.tiles.release(place_);
  }

  __device__ void await_turn() {
    if (!Shape::kTogether) shared_.may_multiply[number_].wait((place_ / 2 + 1 - number_) % 2);
  }
  __device__ void pass_turn() {
    if (!Shape::kTogether && lane_id() == 0) shared_.may_multiply[1 - number_].arrive();
  }

  template <int kRows, Layout kLayout>
  __device__ __forceinline__ void multiply_rows(Values& sums) {
    const uint32_t first = uniform(tile().turn), end = first + uniform(tile().steps);
    sums.template pin<kRows>();
    await_turn();
    uint32_t turn = first;
#pragma unroll 1
    do {
      shared_.stages.await(turn);
      const uint32_t stage = shared_.stage_at(turn);
      if (turn + 1 == end) pass_turn();
      Operands::template add_step<kRows, kLayout>(
          sums, {stage + (kExpands ? 0 : share() * 2 * kPanelBytes), stage + Shape::kRowsOffset},
          turn != first);
      if constexpr (Operands::kFinishesSteps) {
        shared_.stages.release(turn);
      } else {
        cute::warpgroup_wait<1>();
        if (turn != first) shared_.stages.release(turn - 1);
      }
    } while (++turn != end);
    cute::warpgroup_wait<0>();
    sums.template pin<kRows>();
    if (!Operands::kFinishesSteps) shared_.stages.release(end - 1);
  }

  // Gives a tile without steps its zeros.
  __device__ __forceinline__ bool skip_empty(Rounded<Shape::kRows>& rounded) {
    if (uniform(tile().steps) > 0) return false;
    await_turn();
    pass_turn();
    rounded = {};
    return true;
  }

  // With the narrowest of these widths that holds the tile.
  template <Layout kLayout, int kRows, int... kWider>
  __device__ __forceinline__ void multiply(Values& sums) {
    if constexpr (kRows < Shape::kRows) {
      if (uniform(tile().rows) > kRows) return multiply<kLayout, kWider...>(sums);
    }
    multiply_rows<kRows, kLayout>(sums);
  }

  static __device__ __forceinline__ void round(const Values& sums, Rounded<Shape::kRows>& rounded) {
    rounded.set(
        kExpands, [&](int panel, int i) { return sums.panels[panel][i]; },
        [](float a, float b) { return rounded_pair<Result>(a, b); });
  }

  __device__ __forceinline__ void compute(const OuterProductJob& job) {
    Rounded<Shape::kRows> rounded;
    if (!skip_empty(rounded)) {
      Values sums{};
      multiply<Layout::kOuter, 64, 128, 192>(sums);
      round(sums, rounded);
    }
    const Part own = part(kPanelRows);
    const int group = tile().group;
    release_tile();
    rounded.template store<2>(own, {false}, shared_.boxes[number_], {job.y, group});
  }

  template <Layout kLayout>
  __device__ __forceinline__ void multiply_any_rows(Values& sums) {
    if constexpr (kExpands) {
      multiply<kLayout, 16, 64, 128>(sums);
    } else {
      multiply<kLayout, 16, 64, 96, 128, 160, 192>(sums);
    }
  }

  __device__ __forceinline__ void multiply_and_round(const GroupedMatmul& product,
                                                     Rounded<Shape::kRows>& rounded) {
    auto& factors = shared_.factors[number_];
    const bool has_factors = Operands::kBytes == 1 || product.bias;
    // Beside the most sums there are no registers for them.
    constexpr bool kLoadsEarly = Operands::kBytes == 1;
    OwnFactors<Shape::kRows> own;
    if constexpr (kLoadsEarly) own.load(product, tile().group, part(kPanelRows));
    Values sums{};
    if (product.transposed) {
      multiply_any_rows<Layout::kTransposed>(sums);
    } else {
      multiply_any_rows<Layout::kPlain>(sums);
    }
    if constexpr (!kLoadsEarly) {
      if (!has_factors) return round(sums, rounded);
      own.load(product, tile().group, part(kPanelRows));
    }
    own.publish(product, factors);
    sync_warpgroup(1 + number_);
    const bool is_float16 =
        Operands::kBytes == 1 ? product.result == DType::kFloat16 : std::is_same_v<Result, Float16>;
    const OwnColumns columns = Operands::own_columns(product.transposed);
    rounded.set(
        columns.neighbours,
        [&](int panel, int i) {
          return with_factors(sums.panels[panel][i], factors, panel, i, columns);
        },
        [&](float a, float b) {
          return is_float16 ? rounded_pair<Float16>(a, b) : rounded_pair<BFloat16>(a, b);
        });
  }

  __device__ __forceinline__ void compute(const MatmulJob& job) {
    const GroupedMatmul& product = job.product;
    Rounded<Shape::kRows> rounded;
    if (!skip_empty(rounded)) multiply_and_round(product, rounded);
    const Part own = part(job.panel_columns);
    release_tile();

    auto& boxes = shared_.boxes[number_];
    if constexpr (Operands::kBytes == 2 && !kExpands) {
      if (product.epilogue == kSwiGlu) {
        if (product.hidden != nullptr)
          rounded.template store<2>(own, {false}, boxes, {job.hidden, 0, true});
        apply_swiglu<Result>(rounded, own.rows);
        return rounded.template store<1>(own, {false}, boxes, {job.y});
      }
      if (product.epilogue == kSwiGluGrad) {
        SwiGluGradWriter<Result> writer(product, own);
        return rounded.template for_each_batch<2, 2>(
            own, {false}, boxes, [&](int first, int /*rows*/) { writer.write(first, boxes); });
      }
    }
    rounded.template store<2>(own, Operands::own_columns(product.transposed), boxes, {job.y});
  }

  Shared<Shape>& shared_;
  int number_;
  uint32_t place_ = 0;  // In the queue of tiles.
};

}  // namespace anynpu::ops::product
