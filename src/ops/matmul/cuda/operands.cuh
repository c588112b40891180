#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/int_tuple.hpp>
#include <utility>

#include "ops/matmul/cuda/tiles.cuh"

// The multiplication of one stage, for each type and layout of operands, by CUTLASS's instructions.
namespace anynpu::ops::product {

using cute::SM90::GMMA::Major;

// One thread's share of a consumer's tile. Value i of a panel is in the tile's row
// `Accumulator::column(i) + lane_column()`, and in the column that column_of() gives.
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

// A thread has two columns of each panel. They are neighbours if the weights came through
// registers.
__device__ inline int column_of(int panel, int half, bool neighbours) {
  const int within = neighbours ? 2 * hopper::lane_row() + half : hopper::lane_row() + 8 * half;
  return panel * kPanelRows + warp_id() % kGroupWarps * hopper::kWarpRows + within;
}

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
  static constexpr int kBytes = sizeof(Input);
  static constexpr int kDepth = kPanelRowBytes / kInstructionsInStep / kBytes;
  template <int kRows>
  using Size = cute::Shape<cute::_64, cute::Int<kRows>, cute::Int<kDepth>>;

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

  // The tensor cores read bytes only along the inner dimension, so others are turned in registers.
  template <int kRows, int kMaxRows>
  static __device__ __forceinline__ void from_registers(Sums<Sum, kMaxRows>& sums, Stage stage,
                                                        bool adds) {
    using Instruction =
        decltype(cute::SM90::GMMA::rs_op_selector<Input, Input, Total, Size<kRows>>());
    // Matrices 0 and 1 give a lane the inputs 4c to 4c + 3 of two columns, and 2 and 3 those 16
    // later. Lanes with c above 1 get the later pair first, so that eight rows fill all banks.
    const int matrix = lane_id() / 8, place = lane_id() % 8;
    const int row = matrix / 2 * 16 + place / 2 * 4 + (matrix % 2 ^ place / 4) * 2 + place % 2;
    const uint32_t even = lane_id() % 4 < 2 ? 0x6420 : 0x2064, odd = even + 0x1111;
#pragma unroll
    for (int i = 0; i < kInstructionsInStep; ++i) {
      uint32_t turned[2][4];
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        const int piece = (panel * kGroupWarps + warp_id() % kGroupWarps) ^ (row % 8);
        uint32_t read[4];
        hopper::load_transposed(
            read, stage.columns + (i * kDepth + row) * kPanelRowBytes + piece * kPieceBytes);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          turned[panel][j] = __byte_perm(read[j & 2], read[j | 1], j % 2 == 0 ? even : odd);
          cute::warpgroup_fence_operand(turned[panel][j]);
        }
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        const uint32_t* a = turned[panel];
        issue<Instruction, kRows>(sums.panels[panel], adds || i > 0, a[0], a[1], a[2], a[3],
                                  operand_at<Major::K>(stage.rows, i));
      }
      cute::warpgroup_commit_batch();
      if (i + 1 < kInstructionsInStep) cute::warpgroup_wait<1>();
    }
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

template <class Input, class Total, class Register>
struct Bytes : OperandsOf<Input, Total, Register> {
  using Result = void;  // Known only at run time.

  template <int kRows, Layout kLayout, int kMaxRows>
  static __device__ __forceinline__ void multiply(Sums<Register, kMaxRows>& sums, Stage stage,
                                                  bool adds) {
    if constexpr (kLayout == Layout::kTransposed) {
      Bytes::template from_memory<kRows, Major::K, Major::K>(sums, stage, adds);
    } else {
      Bytes::template from_registers<kRows>(sums, stage, adds);
    }
  }
};

struct Int8s : Bytes<int8_t, int32_t, uint32_t> {
  static constexpr int kMaxRows = 128;  // The turned weights need registers too.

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
