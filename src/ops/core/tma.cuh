#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "ops/core/mma.cuh"

// Hopper's tensor copy engine, and the barriers in shared memory that pace it.
//
// A tile lies in shared memory as panels, each 64 16-bit columns wide and aligned to 1,024 bytes.
// Within a panel's rows of 128 bytes, the 16-byte piece p of row r is in place p ^ (r % 8).
namespace anynpu::ops::hopper {

inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kPanelAlignment = 1024;

// For copies of `rows` rows of one panel, from 16-bit elements. The innermost axis comes first, and
// `strides` are those of the others, in elements. What lies outside the sizes reads as zero. Rows
// of 32 or 64 bytes have their own order of pieces.
CUtensorMap panel_map(const void* data, const std::array<int64_t, 4>& sizes,
                      const std::array<int64_t, 3>& strides, int rows,
                      int row_bytes = kPanelRowBytes);

// Orders this thread's ordinary writes to shared memory before the copy engine and tensor cores.
__device__ inline void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A phase ends when all arrivals and all announced bytes are in.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // For the end of the latest phase with this parity. On a new barrier, parity 1 has ended.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// The barriers of buffers that a producer fills and consumers drain, in turn. Each side counts its
// turns from 0.
template <int kStages>
struct Ring {
  Barrier full[kStages];
  Barrier empty[kStages];

  static __device__ uint32_t stage(uint32_t turn) { return turn % kStages; }

  __device__ void init(int consumer_warps, int producers = 1) {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(producers);
      empty[i].init(consumer_warps);
    }
  }

  // Waits until the turn's buffer is free. The producer then arrives at the result.
  __device__ Barrier& acquire(uint32_t turn) {
    empty[stage(turn)].wait(~(turn / kStages) & 1);
    return full[stage(turn)];
  }

  __device__ void await(uint32_t turn) { full[stage(turn)].wait(turn / kStages & 1); }

  // By a whole warp, all of whose lanes are done with the buffer.
  __device__ void release(uint32_t turn) {
    if (lane_id() == 0) empty[stage(turn)].arrive();
  }
};

// By one thread. `done` must expect the bytes, and the map be a __grid_constant__.
__device__ inline void load_panel(uint32_t target, const CUtensorMap& map, int column, int row,
                                  int axis2, int axis3, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target),
      "l"(&map), "r"(column), "r"(row), "r"(axis2), "r"(axis3), "r"(done.address())
      : "memory");
}

// Likewise for plain bytes.
__device__ inline void load_bytes(uint32_t target, const void* source, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(done.address())
      : "memory");
}

// The other way, by one thread, which must wait for the reads before the bytes change or its block
// ends.
__device__ inline void store_panel(const CUtensorMap& map, int column, int row, int axis2,
                                   uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(column), "r"(row), "r"(axis2), "r"(0), "r"(source)
      : "memory");
}
__device__ inline void end_batch_of_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
__device__ inline void await_reads_of_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

template <int kRows, int kColumns>
struct alignas(kPanelAlignment) SharedTile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  uint4 pieces[kPanels][kRows][kPanelRowBytes / sizeof(uint4)];

  // By one thread, which thereby arrives at `done`.
  __device__ void load(const CUtensorMap& map, int row, int axis2, int axis3, Barrier& done) {
    done.arrive_expecting(sizeof(pieces));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      load_panel(shared_address(pieces[panel]), map, panel * kPanelColumns, row, axis2, axis3,
                 done);
    }
  }

  // By a whole warp.
  __device__ void clear_from(int row) {
    constexpr int kPieces = kPanelRowBytes / sizeof(uint4);
#pragma unroll 1
    for (int i = row * kPieces + lane_id(); i < kRows * kPieces; i += kWarpSize) {
      for (auto& panel : pieces) panel[i / kPieces][i % kPieces] = {};
    }
    publish_shared_writes();
    __syncwarp();
  }
};

}  // namespace anynpu::ops::hopper
