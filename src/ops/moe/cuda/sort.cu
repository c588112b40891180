// A radix sort in two launches. A library sort must be told how many bits to look at, which the
// host cannot know without waiting. Here the first launch finds out, and expert ids need a single
// pass.
//
// A pass has two steps. First each chunk of keys counts its digits. Then, knowing all counts, it
// puts its keys in place. The digits are those of key - least.

#include "ops/moe/cuda/sort.cuh"

#include <cub/block/block_scan.cuh>

namespace anynpu::ops::moe {
namespace {

constexpr int kBins = Sort::kBins;
constexpr int kThreads = kBins;  // A thread for each bin.
constexpr int kWarps = kThreads / kWarpSize;

// Of all lanes.
__device__ int64_t largest(int64_t value) {
#if __CUDA_ARCH__ >= 800
  const auto high = static_cast<int32_t>(value >> 32);
  const int32_t top = __reduce_max_sync(kAllLanes, high);
  return int64_t{top} << 32 |
         __reduce_max_sync(kAllLanes, high == top ? static_cast<uint32_t>(value) : 0U);
#else
  return warp_max(value);
#endif
}

struct alignas(16) Bounds {
  int64_t least;
  int64_t most;

  __device__ static Bounds none() { return {INT64_MAX, INT64_MIN}; }
  __device__ void include(const Bounds& other) {
    least = min(least, other.least);
    most = max(most, other.most);
  }

  // Of all lanes' bounds.
  __device__ Bounds over_warp() const { return {~largest(~least), largest(most)}; }
};

// The lanes among `lanes` that have the same digit as this one.
__device__ unsigned peers_of(unsigned digit, unsigned lanes) {
#pragma unroll
  for (int bit = 0; bit < Sort::kDigitBits; ++bit) {
    const bool set = (digit >> bit & 1) != 0;
    const unsigned ballot = __ballot_sync(kAllLanes, set);
    lanes &= set ? ballot : ~ballot;
  }
  return lanes;
}

// How the work and the scratch memory are divided. There is a block for each chunk.
struct Plan {
  Sort sort;
  int run;  // Keys for each warp.
  Bounds* chunk_bounds;
  int32_t* chunk_counts;
  int32_t* progress;  // Steps of chunks that are begun, and that are done.
  int32_t* orders;    // Two arrays of indices, which the passes write in turn.
};

// A block's work on one chunk in one pass.
template <class Key>
class ChunkPass {
 public:
  // The first pass does not know `least` yet. That only rotates its bins.
  __device__ ChunkPass(const Plan& plan, int chunk, int pass, int64_t least)
      : plan_(plan), chunk_(chunk), pass_(pass), least_(pass == 0 ? 0 : least) {}

  // Comes before each of the two below. Returns the bounds of the thread's keys.
  __device__ Bounds count_digits() {
    int32_t* counts = table()[warp_id()];
    for (int bin = lane_id(); bin < kBins; bin += kWarpSize) counts[bin] = 0;
    __syncwarp();
    Bounds bounds = Bounds::none();
    visit_run([&](bool present, int32_t, int64_t key) {
      if (present) atomicAdd(&counts[digit_of(key)], 1);
      bounds.include({key, key});
    });
    __syncthreads();
    return bounds;
  }

  __device__ void publish_counts() const {
    int32_t count = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) count += table()[warp][threadIdx.x];
    plan_.chunk_counts[chunk_ * kBins + threadIdx.x] = count;
  }

  // For the thread's bin: the keys in all chunks, and in those before this one.
  __device__ int2 collect_counts() const {
    constexpr int kBatch = 32;
    int2 counts{};
    for (int first = 0; first < gridDim.x; first += kBatch) {
      int32_t batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        batch[i] =
            first + i < gridDim.x ? plan_.chunk_counts[(first + i) * kBins + threadIdx.x] : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        counts.x += batch[i];
        counts.y += first + i < chunk_ ? batch[i] : 0;
      }
    }
    return counts;
  }

  __device__ void place_keys(int2 counts, int64_t least, bool last) const {
    find_places(counts, digit_of(least));
    int32_t* places = table()[warp_id()];
    visit_run([&](bool present, int32_t index, int64_t key) {
      const unsigned digit = digit_of(key);
      const unsigned peers = peers_of(digit, __ballot_sync(kAllLanes, present));
      const int32_t place = places[digit] + __popc(peers & ((1U << lane_id()) - 1));
      __syncwarp();
      if (present && peers >> lane_id() == 1) places[digit] = place + 1;
      if (present && last) plan_.sort.put(index, place);
      if (present && !last) order_after(pass_)[place] = index;
      __syncwarp();
    });
  }

 private:
  using Table = int32_t[kWarps][kBins];

  // For each warp and bin, first the count and then the next free place.
  __device__ static Table& table() {
    __shared__ Table table;
    return table;
  }

  __device__ int32_t* order_after(int pass) const {
    return plan_.orders + pass % 2 * plan_.sort.count;
  }

  __device__ unsigned digit_of(int64_t key) const {
    return static_cast<unsigned>((static_cast<uint64_t>(key) - least_) >>
                                 (pass_ * Sort::kDigitBits)) %
           kBins;
  }

  __device__ void find_places(int2 counts, unsigned first_bin) const {
    using Scan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage scan;
    __shared__ int32_t origin;
    const unsigned bin = threadIdx.x;
    int32_t place = 0;
    Scan(scan).ExclusiveSum(counts.x, place);
    if (bin == first_bin) origin = place;
    __syncthreads();
    place =
        place - origin + (bin < first_bin ? static_cast<int32_t>(plan_.sort.count) : 0) + counts.y;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const int32_t count = table()[warp][bin];
      table()[warp][bin] = place;
      place += count;
    }
    __syncthreads();
  }

  // Calls `visit(present, index, key)` with all lanes, for the warp's keys in their present order.
  template <class Visit>
  __device__ void visit_run(const Visit& visit) const {
    constexpr int kBatch = 4;
    const int64_t begin = int64_t{chunk_ * kWarps + warp_id()} * plan_.run;
    const auto size = static_cast<int>(min(plan_.sort.count - begin, int64_t{plan_.run}));
    for (int batch = 0; batch < size; batch += kBatch * kWarpSize) {
      int32_t indices[kBatch];
      Key keys[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto at =
            static_cast<int32_t>(begin) + min(batch + i * kWarpSize + lane_id(), size - 1);
        indices[i] = pass_ == 0 ? at : order_after(pass_ - 1)[at];
        keys[i] = static_cast<const Key*>(plan_.sort.keys.data)[indices[i]];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int first = batch + i * kWarpSize;
        if (first < size) visit(first + lane_id() < size, indices[i], keys[i]);
      }
    }
  }

  const Plan& plan_;
  int chunk_;
  int pass_;
  uint64_t least_;
};

template <class Key>
__global__ void __launch_bounds__(kThreads) begin_sort(const __grid_constant__ Plan plan) {
  __shared__ Bounds warp_bounds[kWarps];
  await_earlier_kernels();
  admit_next_kernel();
  ChunkPass<Key> pass(plan, blockIdx.x, 0, 0);
  const Bounds own = pass.count_digits().over_warp();
  if (lane_id() == 0) warp_bounds[warp_id()] = own;
  pass.publish_counts();
  __syncthreads();
  if (warp_id() != 0) return;
  const Bounds bounds = warp_bounds[lane_id() % kWarps].over_warp();
  if (lane_id() == 0) plan.chunk_bounds[blockIdx.x] = bounds;
  if (blockIdx.x == 0 && lane_id() < 2) plan.progress[lane_id()] = 0;
}

// All steps after the first, for keys that need several passes. A block takes the next chunk of the
// next step and waits for the step before. That is held by running blocks, so none waits for ever.
template <class Key>
__device__ void take_steps(const Plan& plan, int64_t least, int passes) {
  __shared__ int ticket;
  const auto chunks = static_cast<int>(gridDim.x);
  while (true) {
    if (threadIdx.x == 0) {
      ticket = atomicAdd(&plan.progress[0], 1);
      const int due = min(ticket / chunks, 2 * passes - 2) * chunks;
      while (*static_cast<volatile int32_t*>(&plan.progress[1]) < due) __nanosleep(20);
      __threadfence();
    }
    __syncthreads();
    const int step = ticket / chunks + 1;
    if (step >= 2 * passes) return;
    ChunkPass<Key> pass(plan, ticket % chunks, step / 2, least);
    pass.count_digits();
    if (step % 2 == 0) {
      pass.publish_counts();
    } else {
      pass.place_keys(pass.collect_counts(), least, step == 2 * passes - 1);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&plan.progress[1], 1);
    }
  }
}

template <class Key>
__global__ void __launch_bounds__(kThreads) finish_sort(const __grid_constant__ Plan plan) {
  admit_next_kernel();
  ChunkPass<Key> pass(plan, blockIdx.x, 0, 0);
  pass.count_digits();
  await_earlier_kernels();
  const int chunks = static_cast<int>(gridDim.x);
  Bounds own = plan.chunk_bounds[min(lane_id(), chunks - 1)];  // Loads beside the counts.
  const int2 counts = pass.collect_counts();  // Used only if this is the only pass.
  for (int chunk = kWarpSize + lane_id(); chunk < chunks; chunk += kWarpSize)
    own.include(plan.chunk_bounds[chunk]);
  const Bounds bounds = own.over_warp();
  const uint64_t spread = static_cast<uint64_t>(bounds.most) - bounds.least;
  if (spread < kBins) return pass.place_keys(counts, bounds.least, true);
  take_steps<Key>(plan, bounds.least,
                  static_cast<int>(ceil_div(64 - __clzll(spread), Sort::kDigitBits)));
}

}  // namespace

void launch_sort(const Sort& sort, cudaStream_t stream) {
  if (sort.count == 0) return;
  const int64_t chunks = Sort::chunks(sort.count);
  Plan plan{.sort = sort,
            .run = static_cast<int>(ceil_div(sort.count, chunks * kThreads) * kWarpSize)};
  plan.chunk_bounds = reinterpret_cast<Bounds*>(sort.scratch);
  plan.chunk_counts = reinterpret_cast<int32_t*>(plan.chunk_bounds + chunks);
  plan.progress = plan.chunk_counts + chunks * kBins;
  plan.orders = plan.progress + 2;

  const bool narrow = sort.keys.dtype == DType::kInt32;
  launch_grid(narrow ? begin_sort<int32_t> : begin_sort<int64_t>, {chunks, kThreads}, stream, plan);
  launch_grid(narrow ? finish_sort<int32_t> : finish_sort<int64_t>, {chunks, kThreads}, stream,
              plan);
}

ANYNPU_CUDA_KERNEL(Sort, launch_sort);

}  // namespace anynpu::ops::moe
