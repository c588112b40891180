#pragma once

#include <memory>
#include <vector>

#include "runtime/engine.h"
#include "runtime/export.h"
#include "runtime/stream.h"

// The process's streams, shared by the C API and PyTorch.
namespace anynpu {

// Lives as long as the process.
ANYNPU_API Stream& default_stream(int device);

// Lives until destroy_stream(), or longer while somebody holds it.
ANYNPU_API std::shared_ptr<Stream> create_stream(int device, StreamKind kind = StreamKind::kNormal);

// Keeps track of a stream that the engine did not make, as create_stream() does.
ANYNPU_API std::shared_ptr<Stream> enrol_stream(std::unique_ptr<Stream> made);

std::vector<std::shared_ptr<Stream>> all_streams();

// Null unless `handle` is the address of a live stream. Never dereferences it.
ANYNPU_API std::shared_ptr<Stream> find_stream(const void* handle);

// Waits for the stream's work, and leaves its faults to the default stream. Throws
// ErrorCode::kParam for that one.
ANYNPU_API void destroy_stream(Stream& stream);

// Waits for all streams of the device, then throws the first error among them.
ANYNPU_API void synchronize_device(int device);

// Waits likewise, but leaves errors for the next synchronisation.
ANYNPU_API void drain_device(int device);

}  // namespace anynpu
