// Attention's forward pass on Hopper, after "FlashAttention-3" (Shah and others, 2024). One block
// stays on each multiprocessor and takes jobs from a counter. Which block computes a row has no
// effect on its value.

#include "ops/attention/cuda/consumer.cuh"
#include "ops/attention/cuda/producers.cuh"

namespace anynpu::ops::attention {
namespace {

// The L2 cache has two halves that may hold the same bytes, and queries and outputs pass through
// it.
constexpr int kCacheShare = 3;

template <class T, class Shape>
__global__ void __launch_bounds__(kThreads, 1)
    attend(const __grid_constant__ Parameters parameters) {
#if ANYNPU_HAS_WGMMA
  extern __shared__ __align__(hopper::kPanelAlignment) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<Shape>*>(memory);
  if (threadIdx.x == 0) {
    constexpr int kConsumerWarps = kConsumers * hopper::kGroupWarps;
    shared.queries.init(kConsumerWarps + 1);  // The warp that loads values reads the jobs too.
    shared.keys.init(kConsumerWarps);
    shared.values.init(kConsumerWarps);
    shared.ragged_value.init(1);
    hopper::publish_shared_writes();
  }
  __syncthreads();
  await_earlier_kernels();

  const int warp = uniform(warp_id());
  if (warp < hopper::kGroupWarps) {
    hopper::shrink_registers<kProducerRegisters>();
    if (warp == 0 && lane_id() == 0) load_queries_and_keys(parameters, shared);
    if (warp == 1) load_values(parameters, shared);
  } else {
    hopper::grow_registers<kConsumerRegisters>();
    Consumer<T, Shape>(parameters.attention, shared, warp - hopper::kGroupWarps).run();
  }
#endif
}

template <class T, class Shape>
void launch_tiled(const AttentionForward& attention, cudaStream_t stream) {
  constexpr size_t kSharedBytes = sizeof(Shared<Shape>);
  allow_shared_bytes(attend<T, Shape>, kSharedBytes);
  const int key_items = attention.table != nullptr ? attention.blocks : attention.items;
  const int bytes_per_key = (attention.key.size + attention.value.size) * sizeof(T);
  Parameters parameters{
      .query = map_of(attention.query, attention.items, kRows),
      .key = map_of(attention.key, key_items, Shape::kKeys),
      .value = map_of(attention.value, key_items, Shape::kKeys),
      .attention = attention,
      .jobs = 0,
      .cached_keys = device_attribute(cudaDevAttrL2CacheSize) / kCacheShare / bytes_per_key};
  for (int i = 0; i < attention.segment_count; ++i) {
    parameters.jobs += jobs_in(attention.segments[i], attention.query.heads);
  }

  const int blocks = std::min(parameters.jobs, device_attribute(cudaDevAttrMultiProcessorCount));
  if (parameters.jobs > blocks) start_counter(attention.counter, 0, stream);
  launch_grid(attend<T, Shape>, {blocks, kThreads, kSharedBytes}, stream, parameters);
}

template <class T>
void launch_typed(const AttentionForward& attention, cudaStream_t stream) {
  const auto fits = [&](int size, int value_size) {
    return attention.key.size <= size && attention.value.size <= value_size;
  };
  if (attention.has_terms()) {
    if (fits(64, 64)) return launch_tiled<T, Tiling<64, 64, 64, 4, true>>(attention, stream);
    return launch_tiled<T, Tiling<128, 128, 64, 4, true>>(attention, stream);
  }
  if (fits(64, 64)) return launch_tiled<T, Tiling<64, 64, 128, 4>>(attention, stream);
  if (fits(128, 128)) return launch_tiled<T, Tiling<128, 128, 128, 2>>(attention, stream);
  if (fits(192, 128)) return launch_tiled<T, Tiling<192, 128, 128, 2>>(attention, stream);
  launch_tiled<T, Tiling<256, 256, 64, 2>>(attention, stream);
}

void launch(const AttentionForward& attention, cudaStream_t stream) {
  dispatch_half(attention.dtype, [&]<class T> { launch_typed<T>(attention, stream); });
}

ANYNPU_CUDA_KERNEL(AttentionForward, launch);

}  // namespace
}  // namespace anynpu::ops::attention
