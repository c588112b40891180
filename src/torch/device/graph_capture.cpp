#include "torch/device/graph_capture.h"

#include <algorithm>
#include <set>

#include "runtime/error.h"
#include "runtime/fork.h"

namespace anynpu::backend {
namespace {

Guarded<std::set<std::shared_ptr<GraphCapture>>>& open_captures() {
  static auto* const captures = new Guarded<std::set<std::shared_ptr<GraphCapture>>>;
  return *captures;
}

}  // namespace

void note_capture_began(std::shared_ptr<GraphCapture> capture) {
  const std::scoped_lock lock(open_captures().mutex);
  open_captures().value.insert(std::move(capture));
}

void note_capture_ended(const std::shared_ptr<GraphCapture>& capture) {
  const std::scoped_lock lock(open_captures().mutex);
  open_captures().value.erase(capture);
}

void refuse_wait_during_captures() {
  if (!any_stream_captures()) return;
  const std::scoped_lock lock(open_captures().mutex);
  if (std::ranges::none_of(open_captures().value, &GraphCapture::forbids_waits_on_this_thread)) {
    return;
  }
  fail(ErrorCode::kNotSupported,
       "waiting for a stream is not permitted while another one is capturing a graph, unless "
       "capture_error_mode allows it");
}

}  // namespace anynpu::backend
