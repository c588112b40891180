#include "torch/device/sharing.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Event.h>

#include <cstring>

#include "python/bindings.h"
#include "runtime/error.h"
#include "runtime/shared_event.h"
#include "runtime/stream_registry.h"
#include "torch/graph/events.h"
#include "torch/guard.h"

namespace anynpu::python {
namespace {

c10::Storage storage_of(py::handle object) {
  if (!torch::isStorage(object.ptr())) throw py::type_error("expected a storage");
  return torch::createStorage(object.ptr());
}

c10::Event& event_of(py::handle object) {
  c10::Event* event =
      THPEvent_Check(object.ptr()) ? &reinterpret_cast<THPEvent*>(object.ptr())->event : nullptr;
  if (event == nullptr || event->device_type() != c10::kPrivateUse1) {
    throw py::type_error("expected an npu event");
  }
  return *event;
}

template <class T>
py::bytes packed(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

BlockReference reference_of(const std::string& bytes) {
  BlockReference reference{};
  if (bytes.size() != sizeof(reference))
    throw py::value_error("expected a handle from _share_npu_");
  std::memcpy(&reference, bytes.data(), sizeof(reference));
  return reference;
}

}  // namespace

void bind_sharing(py::module_& module) {
  module.def("_owns_bytes",
             [](py::handle storage) { return backend::owns_bytes(storage_of(storage)); });
  module.def("_engine_alias", [](py::handle storage) {
    return py::reinterpret_steal<py::object>(
        torch::createPyObject(backend::engine_alias(storage_of(storage))));
  });
  module.def("_take_bytes", [](py::handle storage, py::handle donor) {
    backend::take_bytes(storage_of(storage), storage_of(donor));
  });

  module.def("_send_bytes", [](py::handle object) {
    const c10::Storage storage = storage_of(object);
    const BlockReference sent = [&] {
      const py::gil_scoped_release without_gil;
      return backend::send_bytes(storage);
    }();
    return py::make_tuple(packed(sent.file), sent.address, packed(sent), sent.ticket);
  });
  module.def("_receive_bytes", [](py::handle storage, const std::string& reference) {
    backend::receive_bytes(storage_of(storage), reference_of(reference));
  });
  module.def("_decline_bytes",
             [](const std::string& reference) { decline_block(reference_of(reference)); });
  module.def("_collect_sent_bytes", &collect_shared_blocks);
  module.def("_fail_at_next_wait", [](int device, const std::string& message) {
    post_fault(new_launch(default_stream(device).lineage().source()),
               {ErrorDomain::kPta, ErrorCode::kUnavailable, message});
  });

  module.def("_share_event", [](py::handle event, int device, const std::string& handle) {
    backend::adopt_event(event_of(event), make_shared_event(device, handle), device);
  });
  module.def("_event_handle", [](py::handle event) {
    const auto* ours = static_cast<backend::StreamEvent*>(event_of(event).eventId());
    auto* shared = ours != nullptr ? dynamic_cast<SharedEvent*>(&ours->engine_event()) : nullptr;
    if (shared == nullptr) {
      fail(ErrorCode::kParam, "only an Event(interprocess=True) can go to another process");
    }
    return py::bytes(shared->handle());
  });
}

}  // namespace anynpu::python
