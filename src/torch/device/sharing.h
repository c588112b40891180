#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/core/Storage.h>

#include "runtime/export.h"
#include "runtime/memory/shared_blocks.h"

// Bytes that several storages or processes see.
namespace anynpu::backend {

// Whether an npu storage is all of a block that it allocated, and the only one that points there.
ANYNPU_API bool owns_bytes(const c10::Storage& storage);

// An engine storage that keeps the twin's bytes alive, for Python to hand to PyTorch's CUDA IPC.
ANYNPU_API c10::Storage engine_alias(const c10::Storage& storage);

// The host engine's counterparts of that. The second fills a storage that is empty.
ANYNPU_API BlockReference send_bytes(const c10::Storage& storage);
ANYNPU_API void receive_bytes(const c10::Storage& storage, const BlockReference& reference);

// Points an npu storage at the bytes of an engine storage, which is left empty. The device's
// statistics stay as they are.
ANYNPU_API void take_bytes(const c10::Storage& storage, const c10::Storage& donor);

// Makes the storage of `dst` a window on that of `src`, from its element `index` on.
void change_data_ptr(const at::Tensor& dst, const at::Tensor& src, int64_t index);

}  // namespace anynpu::backend
