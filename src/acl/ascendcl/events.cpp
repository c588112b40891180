#include <mutex>

#include "acl/acl_rt.h"
#include "acl/core/contexts.h"
#include "acl/core/handles.h"
#include "acl/core/status.h"
#include "runtime/devices.h"
#include "runtime/trace.h"

using namespace anynpu;
using namespace anynpu::acl;
using trace::Observer;

namespace {

class EventObject {
 public:
  static constexpr std::string_view kKind = "aclrtEvent";

  EventObject() { reset(); }

  std::shared_ptr<Event> get() {
    const std::scoped_lock lock(mutex_);
    return event_;
  }

  // Forgets the record. Waits that have begun are not affected.
  void reset() {
    const std::scoped_lock lock(mutex_);
    event_ = engine().make_event(/*timing=*/true);
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<Event> event_;
};

std::shared_ptr<Event> event_of(aclrtEvent event, std::string_view argument = "event") {
  return find<EventObject>(argument, event)->get();
}

// Every event can do all that the flags ask for.
aclError create_event(std::string_view function, aclrtEvent* event) {
  return guard(function, [&] {
    thread_device();
    store("event", event, [] { return create<EventObject>(); });
  });
}

}  // namespace

aclError aclrtCreateEvent(aclrtEvent* event) { return create_event(__func__, event); }

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t /*flag*/) {
  return create_event(__func__, event);
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t /*flag*/) {
  return create_event(__func__, event);
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  return guard(__func__, [&] {
    take<EventObject>("event", event);
    trace::notify(&Observer::event_destroyed, event);
  });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return guard(__func__, [&] {
    const std::shared_ptr<Stream> target = stream_of(stream);
    event_of(event)->record(*target);
    trace::notify(&Observer::event_recorded, event, *target);
  });
}

aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream) {
  return guard(__func__, [&] {
    stream_of(stream);
    find<EventObject>("event", event)->reset();
  });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  return guard(__func__, [&] {
    const std::shared_ptr<Stream> target = stream_of(stream);
    event_of(event)->block(*target);
    trace::notify(&Observer::event_waited, event, *target);
  });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return guard(__func__, [&] {
    event_of(event)->synchronize();
    trace::notify(&Observer::event_synchronized, event);
  });
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  return guard(__func__, [&] {
    *not_null("status", status) = event_of(event)->query() ? ACL_EVENT_RECORDED_STATUS_COMPLETE
                                                           : ACL_EVENT_RECORDED_STATUS_NOT_READY;
    if (*status == ACL_EVENT_RECORDED_STATUS_COMPLETE) {
      event_of(event)->synchronize();  // For its faults: the caller may now read results.
      trace::notify(&Observer::event_synchronized, event);
    }
  });
}

aclError aclrtEventElapsedTime(float* ms, aclrtEvent startEvent, aclrtEvent endEvent) {
  return guard(__func__, [&] {
    const std::shared_ptr<Event> start = event_of(startEvent, "startEvent");
    const std::shared_ptr<Event> end = event_of(endEvent, "endEvent");
    *not_null("ms", ms) = static_cast<float>(end->milliseconds_since(*start));
  });
}
