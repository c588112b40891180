#pragma once

#include <c10/core/Event.h>

#include <memory>

#include "runtime/export.h"
#include "runtime/stream.h"

// PyTorch's interface to devices, streams and events.
namespace anynpu::backend {

void register_guard();

// Gives an npu event that was never recorded this implementation, without recording it.
ANYNPU_API void adopt_event(c10::Event& event, std::unique_ptr<Event> implementation, int device);

}  // namespace anynpu::backend
