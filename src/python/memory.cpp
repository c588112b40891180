#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "runtime/devices.h"
#include "runtime/memory/device_memory.h"
#include "runtime/stream_registry.h"
#include "torch/device/allocator.h"
#include "torch/device/custom_allocator.h"
#include "torch/device/pinned_allocator.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"

namespace anynpu::python {
namespace {

using namespace pybind11::literals;

py::dict to_dict(const c10::CachingAllocator::Stat& stat) {
  return py::dict("current"_a = stat.current, "peak"_a = stat.peak, "allocated"_a = stat.allocated,
                  "freed"_a = stat.freed);
}

py::dict pinned_stats() {
  const at::HostStats stats = backend::pinned_allocator().get_stats();
  return py::dict("allocations"_a = to_dict(stats.allocations),
                  "allocated_bytes"_a = to_dict(stats.allocated_bytes),
                  "active_requests"_a = to_dict(stats.active_requests),
                  "active_bytes"_a = to_dict(stats.active_bytes),
                  "num_host_alloc"_a = stats.num_host_alloc,
                  "num_host_free"_a = stats.num_host_free);
}

// For each segment: whether it is in the small pool, and (address, size, requested) of its blocks.
py::list host_segments(int device) {
  drain_device(device);  // Then no block is held by queued work alone.
  py::list segments;
  for (const BlockCache::SegmentInfo& segment : DeviceMemory::of(device).segments()) {
    py::list blocks;
    for (const BlockCache::BlockInfo& block : segment.blocks) {
      blocks.append(py::make_tuple(block.address, block.size, block.requested));
    }
    segments.append(py::make_tuple(segment.small, blocks));
  }
  return segments;
}

// In the form of PyTorch's device traces.
py::list history(int device) {
  py::list entries;
  for (const DeviceMemory::HistoryEntry& entry : DeviceMemory::of(device).history()) {
    py::list frames;
    for (const StackFrame& frame : entry.frames) {
      frames.append(
          py::dict("filename"_a = frame.file, "line"_a = frame.line, "name"_a = frame.function));
    }
    const auto add = [&](const char* action) {
      entries.append(py::dict("action"_a = action,
                              "addr"_a = reinterpret_cast<uintptr_t>(entry.charge.address),
                              "size"_a = entry.charge.requested, "stream"_a = 0,
                              "time_us"_a = entry.time_us, "frames"_a = frames));
    };
    add(entry.is_allocation ? "alloc" : "free_requested");
    if (!entry.is_allocation) add("free_completed");
  }
  return entries;
}

}  // namespace

void bind_memory(py::module_& module) {
  module.def("_capacity", &device_capacity);
  module.def("_devices_in_use", [] {
    std::vector<int> devices;
    for (const DeviceMemory* memory : DeviceMemory::in_use()) devices.push_back(memory->device());
    return devices;
  });
  module.def("_get_memory_fraction",
             [](int device) { return DeviceMemory::of(device).fraction(); });
  module.def("_set_memory_fraction",
             [](int device, double fraction) { DeviceMemory::of(device).set_fraction(fraction); });
  module.def("_has_expandable_segments",
             [](int device) { return DeviceMemory::of(device).config().expandable_segments; });
  module.def("_set_allocator_settings", [](const std::string& text) {
    backend::configure_allocator(AllocatorConfig::parse(text));
  });

  module.def("_oom_rejections",
             [](int device) { return DeviceMemory::of(device).stats().rejections; });
  module.def("_set_custom_allocator", [](uintptr_t allocate, uintptr_t free) {
    backend::set_custom_allocator({allocate, free});
  });
  module.def("_exchange_thread_allocator", [](int device, uintptr_t allocate, uintptr_t free) {
    const auto former = backend::exchange_thread_allocator(device, {allocate, free});
    return std::pair(former.allocate, former.free);
  });
  module.def("_erase_stream", [](const at::Tensor& tensor, c10::Stream stream) {
    backend::erase_stream(tensor.storage().data_ptr(), backend::runtime_stream(stream));
  });
  module.def("_take_memory_notes", [](bool from_now_on) {
    py::list notes;
    for (const backend::MemoryNote& note : backend::take_memory_notes(from_now_on)) {
      notes.append(py::make_tuple(reinterpret_cast<uintptr_t>(note.address), note.allocated,
                                  note.active, reinterpret_cast<uintptr_t>(note.stream)));
    }
    return notes;
  });

  module.def("_host_segments", &host_segments);
  module.def("_memory_history", &history);
  module.def("_record_memory_history", [](int device, size_t max_entries, bool with_frames) {
    DeviceMemory::of(device).record_history(max_entries, with_frames);
  });

  module.def("_register_host_memory", &backend::register_host_memory);
  module.def("_unregister_host_memory", &backend::unregister_host_memory);
  module.def("_pinned_stats", &pinned_stats);
  module.def(
      "_pinned_empty_cache", [] { backend::pinned_allocator().empty_cache(); }, WithoutGil());
  module.def("_pinned_reset_peak", [] { backend::pinned_allocator().reset_peak_stats(); });
  module.def("_pinned_reset_accumulated",
             [] { backend::pinned_allocator().reset_accumulated_stats(); });
}

}  // namespace anynpu::python
