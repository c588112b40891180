#pragma once

#include "torch/npu_ops/core/op.h"

// The gated delta rule by matrix products, a chunk of tokens at a time (Yang, Kautz
// and Hatamizadeh, arXiv 2412.06464). Lengths stay on the device.
namespace anynpu::backend::recurrent {

struct ChunkedDeltaRule {
  static constexpr int64_t kChunk = 64;

  // Chunks run one after the other, and each sequence may add one that is mostly padding.
  static bool pays(int64_t tokens, int64_t sequences) {
    return sequences > 0 && tokens >= 2 * kChunk * sequences;
  }

  // Returns the output, and advances the float32 `states`.
  Tensor run(const Tensor& states, bool on_host) const;

  Tensor query, key, value, beta;
  Tensor g;     // May be undefined.
  Tensor ends;  // int64, in order and within the tokens.
  double scale = 1;
};

}  // namespace anynpu::backend::recurrent
