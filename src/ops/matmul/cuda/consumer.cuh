#pragma once

#include "ops/matmul/cuda/epilogue.cuh"
#include "ops/matmul/cuda/producer.cuh"

namespace anynpu::ops::product {

// A warpgroup that multiplies tiles and writes them.
template <class Operands, class Shape>
class Consumer {
 public:
  __device__ Consumer(Shared<Shape>& shared, int number, int blocks)
      : shared_(shared), number_(number), blocks_(blocks) {}

  template <class Job>
  __device__ __forceinline__ void run(const Job& job) {
    constexpr int kStride = kConsumers / Shape::kSharers;
    for (place_ = Shape::kTogether ? 0 : number_;; place_ += kStride) {
      shared_.tiles.await(place_);
      if (hopper::uniform(tile().rows) == 0) return;
      compute(job);
    }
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
  __device__ __forceinline__ void multiply_rows(Values& sums, bool has_offset) {
    const uint32_t first = hopper::uniform(tile().turn),
                   end = first + hopper::uniform(tile().steps);
    sums.template pin<kRows>();
    await_turn();
    uint32_t turn = first;
#pragma unroll 1
    do {
      shared_.stages.await(turn);
      const uint32_t stage = shared_.stage_at(turn);
      if (turn + 1 == end) pass_turn();
      Operands::template add_step<kRows, kLayout>(
          sums,
          {stage + (kExpands ? 0 : share() * 2 * kPanelBytes), stage + Shape::kRowsOffset,
           has_offset},
          turn != first);
      if constexpr (Operands::kFinishesSteps) {
        shared_.stages.release_in_cluster(turn, blocks_);
      } else {
        cute::warpgroup_wait<1>();
        if (turn != first) shared_.stages.release_in_cluster(turn - 1, blocks_);
      }
    } while (++turn != end);
    cute::warpgroup_wait<0>();
    sums.template pin<kRows>();
    if (!Operands::kFinishesSteps) shared_.stages.release_in_cluster(end - 1, blocks_);
  }

  // Gives a tile without steps its zeros.
  __device__ __forceinline__ bool skip_empty(Rounded<Shape::kRows>& rounded) {
    if (hopper::uniform(tile().steps) > 0) return false;
    await_turn();
    pass_turn();
    rounded = {};
    return true;
  }

  // With the narrowest of these widths that holds the tile.
  template <Layout kLayout, int kRows, int... kWider>
  __device__ __forceinline__ void multiply(Values& sums, bool has_offset = false) {
    if constexpr (kRows < Shape::kRows) {
      if (hopper::uniform(tile().rows) > kRows)
        return multiply<kLayout, kWider...>(sums, has_offset);
    }
    multiply_rows<kRows, kLayout>(sums, has_offset);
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
    Part own = part(kPanelRows);
    own.row += int64_t{tile().group} * job.product.left_width;
    release_tile();
    Chunk& chunk = shared_.chunks[number_];
    rounded.for_each_chunk(own, {false}, chunk, [&](int first) {
      write_plain(own, first, chunk, job.product.y, job.product.right_width);
    });
  }

  __device__ __forceinline__ void multiply_and_round(const GroupedMatmul& product,
                                                     Rounded<Shape::kRows>& rounded) {
    auto& factors = shared_.factors[number_];
    const bool has_factors = Operands::kBytes == 1 || product.bias;
    if (has_factors) load_factors(product, tile().group, part(kPanelRows), factors);
    Values sums{};
    if (product.transposed) {
      multiply<Layout::kTransposed, 16, 64, 96, 128, 160, 192>(sums,
                                                               product.integers.offset != nullptr);
    } else {
      multiply<Layout::kPlain, 16, 64, 96, 128, 160, 192>(sums, product.integers.offset != nullptr);
    }
    if constexpr (Operands::kBytes == 2) {
      if (!has_factors) return round(sums, rounded);
    }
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

    Chunk& chunk = shared_.chunks[number_];
    if constexpr (Operands::kBytes == 2 && !kExpands) {
      if (product.epilogue == kSwiGlu) {
        return rounded.for_each_chunk(own, {false}, chunk, [&](int first) {
          write_swiglu<Result>(product, own, first, chunk);
        });
      }
      if (product.epilogue == kSwiGluGrad) {
        SwiGluGradWriter<Result> writer(product, own);
        return rounded.for_each_chunk(own, {false}, chunk,
                                      [&](int first) { writer.write(first, chunk); });
      }
    }
    rounded.for_each_chunk(own, Operands::own_columns(product.transposed), chunk, [&](int first) {
      write_plain(own, first, chunk, product.y, product.outputs);
    });
  }

  Shared<Shape>& shared_;
  int number_;
  int blocks_;
  uint32_t place_ = 0;  // In the queue of tiles.
};

}  // namespace anynpu::ops::product
