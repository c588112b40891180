#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // For 160 rows.
#include <cute/arch/mma_sm90.hpp>
#include <cute/int_tuple.hpp>
#include <utility>

#include "ops/matmul/cuda/integer_tiles.cuh"
#include "ops/matmul/cuda/tiles.cuh"

// The multiplication of one stage, for each type and layout of operands, by CUTLASS's instructions.
namespace anynpu::ops::product {

using cute::SM90::GMMA::Major;

// One thread's share of a consumer's tile. Value i of a panel is in the tile's row
// `Accumulator::column(i) + lane_column()`, and in the column that OwnColumns gives.
template <class Sum, int kRows>
struct Sums {
  static constexpr int kCount = kRows / 2;

  Sum panels[2][kCount];

  template <int kUsedRows = kRows, class Visit>
  __device__ __forceinline__ void each(const Visit& visit) {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
#pragma unroll
      for (int i = 0; i < kUsedRows / 2; ++i) visit(panels[panel][i], panel, i);
    }
  }

  template <int kUsedRows>
  __device__ __forceinline__ void pin() {
    each<kUsedRows>([](Sum& sum, int, int) { cute::warpgroup_fence_operand(sum); });
  }
};

// A thread has two columns of each panel, among its consumer's. They are neighbours if the weights
// came through registers.
struct OwnColumns {
  bool neighbours;
  int first = warp_id() % kGroupWarps * kWarpRows + (neighbours ? 2 : 1) * lane_row();
  int panel_step = kPanelRows;

  __device__ int of(int panel, int half) const {
    return first + panel * panel_step + (neighbours ? 1 : 8) * half;
  }
};

// Where a consumer's operands are in a stage.
struct Stage {
  uint32_t columns;
  uint32_t rows;
};

inline constexpr int kInstructionsInStep = 4;

// For instruction `i` of a step. With Major::K, a row of a panel runs along the inner dimension.
template <Major kMajor>
__device__ uint64_t operand_at(uint32_t panels, int i) {
  const int bytes = i * (kMajor == Major::K ? kPanelRowBytes : kPanelBytes) / kInstructionsInStep;
  return hopper::Descriptor(panels, kPanelBytes).at(bytes);
}

template <class Instruction, int kRows, class Sum, class... Inputs>
__device__ __forceinline__ void issue(Sum* sums, bool adds, const Inputs&... inputs) {
  using cute::SM90::GMMA::ScaleOut;
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Instruction::fma(inputs..., sums[kIndex]..., adds ? ScaleOut::One : ScaleOut::Zero);
  }(std::make_integer_sequence<int, kRows / 2>());
}

// `Input` is CUTLASS's name for the type.
template <class Input, class Total, class Register>
struct OperandsOf {
  using Sum = Register;
  static constexpr bool kFinishesSteps = false;
  static constexpr int kBoxes = 6;
  static constexpr int kIntegerBits = 0;  // Of a weight that is expanded to floats.
  static constexpr int kConsumerWeightBytes = 2 * kPanelBytes;  // In a stage.
  static constexpr int kBytes = sizeof(Input);
  static constexpr int kDepth = kPanelRowBytes / kInstructionsInStep / kBytes;
  template <int kRows>
  using Size = cute::Shape<cute::_64, cute::Int<kRows>, cute::Int<kDepth>>;

  static __device__ OwnColumns own_columns(bool transposed) { return {kBytes == 1 && !transposed}; }

  template <int kRows, Major kColumnsMajor, Major kRowsMajor, int kMaxRows>
  static __device__ __forceinline__ void from_memory(Sums<Sum, kMaxRows>& sums, Stage stage,
                                                     bool adds) {
    using Instruction = decltype(cute::SM90::GMMA::ss_op_selector<Input, Input, Total, Size<kRows>,
                                                                  kColumnsMajor, kRowsMajor>());
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kInstructionsInStep; ++i) {
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        issue<Instruction, kRows>(sums.panels[panel], adds || i > 0,
                                  operand_at<kColumnsMajor>(stage.columns + panel * kPanelBytes, i),
                                  operand_at<kRowsMajor>(stage.rows, i));
      }
    }
    cute::warpgroup_commit_batch();
  }

  // Starts instruction `i` of a step, for both panels.
  template <int kRows, int kMaxRows>
  static __device__ __forceinline__ void from_registers(Sums<Sum, kMaxRows>& sums,
                                                        uint32_t (&weights)[2][4], Stage stage,
                                                        int i, bool adds) {
    using Instruction =
        decltype(cute::SM90::GMMA::rs_op_selector<Input, Input, Total, Size<kRows>>());
#pragma unroll
    for (int j = 0; j < 8; ++j) cute::warpgroup_fence_operand(weights[j / 4][j % 4]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      const uint32_t* a = weights[panel];
      issue<Instruction, kRows>(sums.panels[panel], adds || i > 0, a[0], a[1], a[2], a[3],
                                operand_at<Major::K>(stage.rows, i));
    }
    cute::warpgroup_commit_batch();
    if (i + 1 < kInstructionsInStep) cute::warpgroup_wait<1>();
  }
};

enum class Layout : uint8_t {
  kPlain,       // The weight's columns are contiguous.
  kTransposed,  // Its inputs are.
  kOuter,       // A GroupedOuterProduct.
};

// Each add_step() starts a stage's product, which `adds` to the sums or replaces them. At most one
// batch of instructions is left running, which reads only that stage; with kFinishesSteps, none.

template <class T>
struct Halves
    : OperandsOf<std::conditional_t<std::is_same_v<T, Float16>, cute::half_t, cute::bfloat16_t>,
                 float, float> {
  using Result = T;
  static constexpr int kMaxRows = 192;

  template <int kRows, Layout kLayout>
  static __device__ __forceinline__ void add_step(Sums<float, kMaxRows>& sums, Stage stage,
                                                  bool adds) {
    Halves::template from_memory<kRows, kLayout == Layout::kTransposed ? Major::K : Major::MN,
                                 kLayout == Layout::kOuter ? Major::MN : Major::K>(sums, stage,
                                                                                   adds);
  }
};

// The consumers share one tile of integers, whose place is the stage's start.
template <class T, int kBits, bool kHasOffset>
struct Expanding : Halves<T> {
  using Places = integers::Tile<kBits>;
  static constexpr int kMaxRows = 128;
  static constexpr int kBoxes = 8;
  static constexpr int kIntegerBits = kBits;
  static constexpr int kConsumerWeightBytes =
      (Places::kBytes + integers::kParameterBytes) / kConsumers;

  static __device__ OwnColumns own_columns(bool transposed) {
    const int first = Places::column_of(0, transposed);
    return {true, warp_id() % kGroupWarps * integers::kWarpColumns + first,
            Places::column_of(1, transposed) - first};
  }

  template <int kRows, Layout kLayout>
  static __device__ __forceinline__ void add_step(Sums<float, kMaxRows>& sums, Stage stage,
                                                  bool adds) {
#pragma unroll
    for (int chunk = 0; chunk < integers::kChunks; ++chunk) {
      const integers::Chunk<T, kBits, kLayout == Layout::kTransposed, kHasOffset> values(
          stage.columns, warp_id() - kGroupWarps, chunk);

#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint32_t weights[2][4];
        values.expand(i, weights);
        Expanding::template from_registers<kRows>(sums, weights, stage, 2 * chunk + i, adds);
      }
    }
  }
};

template <class Input, class Total, class Register>
struct Bytes : OperandsOf<Input, Total, Register> {
  using Result = void;  // Known only at run time.

  template <int kRows, Layout kLayout, int kMaxRows>
  static __device__ __forceinline__ void multiply(Sums<Register, kMaxRows>& sums, Stage stage,
                                                  bool adds) {
    if constexpr (kLayout == Layout::kTransposed) {
      Bytes::template from_memory<kRows, Major::K, Major::K>(sums, stage, adds);
    } else {
#pragma unroll
      for (int i = 0; i < kInstructionsInStep; ++i) {
        uint32_t turned[2][4];
#pragma unroll
        for (int panel = 0; panel < 2; ++panel) {
          integers::load_turned(turned[panel], stage.columns + i * Bytes::kDepth * kPanelRowBytes,
                                panel * kGroupWarps + warp_id() % kGroupWarps);
        }
        Bytes::template from_registers<kRows>(sums, turned, stage, i, adds);
      }
    }
  }
};

struct Int8s : Bytes<int8_t, int32_t, uint32_t> {
  static constexpr int kMaxRows = 128;  // The turned weights need registers too.
  static constexpr int kBoxes = 2;      // A fourth stage is worth more.

  template <int kRows, Layout kLayout>
  static __device__ __forceinline__ void add_step(Sums<Sum, kMaxRows>& sums, Stage stage,
                                                  bool adds) {
    multiply<kRows, kLayout>(sums, stage, adds);
  }
};

// The tensor cores keep only some 14 bits of a float8 sum, so each step's is added in float32.
struct Float8s : Bytes<cute::float_e4m3_t, float, float> {
  static constexpr int kMaxRows = 96;
  static constexpr bool kFinishesSteps = true;

  template <int kRows, Layout kLayout>
  static __device__ __forceinline__ void add_step(Sums<Sum, kMaxRows>& sums, Stage stage,
                                                  bool /*adds*/) {
    Sums<float, kRows> step;
    multiply<kRows, kLayout>(step, stage, false);
    cute::warpgroup_wait<0>();
    step.template pin<kRows>();
    step.each([&](float value, int panel, int i) { sums.panels[panel][i] += value; });
  }
};

}  // namespace anynpu::ops::product
