#pragma once

#include "ops/attention/cuda/tiles.cuh"

// The two warps that feed a block's consumers. Being apart, neither waits for the other's buffers.
namespace anynpu::ops::attention {

__device__ inline int kv_head_of(const AttentionForward& attention, const Job& job) {
  return job.head / (attention.query.heads / attention.key.heads);
}

struct KeyPlace {
  int token, item;
};

// A block that does not exist reads as zeros.
__device__ inline KeyPlace place_of(const AttentionForward& attention, const Job& job, int key) {
  if (attention.table == nullptr) return {key, job.item};
  const int block = attention.table[key / attention.key.tokens];
  const bool exists = block >= 0 && block < attention.blocks;
  if (!exists) attention.report_block(block, attention.blocks);
  return {key % attention.key.tokens, exists ? block : attention.blocks};
}

// One thread, which also takes the block's jobs.
template <class Shape>
__device__ void load_queries_and_keys(const Parameters& parameters, Shared<Shape>& shared) {
  const AttentionForward& attention = parameters.attention;
  const int blocks = static_cast<int>(gridDim.x);
  Schedule<Shape> schedule;
  int index = static_cast<int>(blockIdx.x);
  for (uint32_t turn = 0, key_turn = 0;; ++turn) {
    const Job job = schedule.job(parameters, index);
    hopper::Barrier& full = shared.queries.acquire(turn);
    shared.job = job;
    if (job.steps == 0) return full.arrive();

    const AttentionForward::Segment& segment = attention.segments[job.segment];
    shared.query.load(parameters.query, segment.first_row + job.row, job.head, job.item, full);
    const int head = kv_head_of(attention, job);
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, ++key_turn) {
      const KeyPlace place =
          place_of(attention, job, segment.first_key + job.key - step * Shape::kKeys);
      shared.key[shared.keys.stage(key_turn)].load(parameters.key, place.token, head, place.item,
                                                   shared.keys.acquire(key_turn));
    }
    index = blocks + (parameters.jobs > blocks ? atomicAdd(attention.counter, 1) : 0);
  }
}

// One warp.
template <class Shape>
__device__ void load_values(const Parameters& parameters, Shared<Shape>& shared) {
  const AttentionForward& attention = parameters.attention;
  const bool leads = lane_id() == 0;
  for (uint32_t turn = 0, value_turn = 0, ragged_turn = 0;; ++turn) {
    const Job job = await_job(shared, turn);
    shared.queries.release(turn);
    if (job.steps == 0) return;

    const AttentionForward::Segment& segment = attention.segments[job.segment];
    const int head = kv_head_of(attention, job);
    const int end = segment.first_key + segment.keys;
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, ++value_turn) {
      const int key = segment.first_key + job.key - step * Shape::kKeys;
      auto& tile = shared.value[shared.values.stage(value_turn)];
      hopper::Barrier& full = shared.values.acquire(value_turn);
      // Tokens after the segment get a weight of 0, which would not silence a NaN among them.
      const bool ragged =
          key + Shape::kKeys > end && (attention.table != nullptr || end < attention.value.tokens);
      if (leads) {
        const KeyPlace place = place_of(attention, job, key);
        tile.load(parameters.value, place.token, head, place.item,
                  ragged ? shared.ragged_value : full);
      }
      if (ragged) {
        shared.ragged_value.wait(ragged_turn++ % 2);
        tile.clear_from(end - key);
        if (leads) full.arrive();
      }
      __syncwarp();
    }
  }
}

}  // namespace anynpu::ops::attention
