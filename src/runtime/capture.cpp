#include "runtime/capture.h"

#include <map>

#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/settings.h"

namespace anynpu {
namespace {

Guarded<std::map<const Stream*, Capture*>>& captures() {
  static auto* const all = new Guarded<std::map<const Stream*, Capture*>>;
  return *all;
}

}  // namespace

std::atomic<int> detail::g_capturing_streams{0};

Capture* detail::find_capture(const Stream* stream) {
  const std::scoped_lock lock(captures().mutex);
  const auto found = captures().value.find(stream);
  return found != captures().value.end() ? found->second : nullptr;
}

void set_capture(Stream& stream, Capture* capture) {
  const std::scoped_lock lock(captures().mutex);
  auto& all = captures().value;
  detail::g_capturing_streams += int{capture != nullptr} - int{all.contains(&stream)};
  all[&stream] = capture;
  std::erase_if(all, [](const auto& entry) { return entry.second == nullptr; });
}

void refuse_in_capture(const Stream& stream, std::string_view what) {
  if (capture_of(stream) == nullptr) return;
  fail(ErrorCode::kNotSupported, what,
       " is not permitted while the stream is capturing a graph: it needs the results of work "
       "that only runs at replay");
}

void synchronize_if_blocking(Stream& stream) {
  if (settings().launch_blocking && capture_of(stream) == nullptr) stream.synchronize();
}

}  // namespace anynpu
