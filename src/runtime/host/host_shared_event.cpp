// The event is two counters in a memory file.

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <thread>

#include "runtime/error.h"
#include "runtime/exit.h"
#include "runtime/host/host_stream.h"
#include "runtime/host/memory_file.h"
#include "runtime/shared_event.h"
#include "runtime/wait.h"

namespace anynpu {
namespace {

constexpr auto kPoll = std::chrono::microseconds(100);

struct Counters {
  std::atomic<uint64_t> recorded;
  std::atomic<uint64_t> completed;
  std::atomic<pid_t> recorder;
};

using Handle = MemoryFile::Handle;

bool is_running(pid_t process) {
  std::string status;
  std::getline(std::ifstream(concat("/proc/", process, "/stat")), status);
  const size_t name_end = status.rfind(") ");
  return name_end != std::string::npos && status[name_end + 2] != 'Z';
}

class Mapping {
 public:
  explicit Mapping(MemoryFile file)
      : file_(std::move(file)), counters_(static_cast<Counters*>(file_.map(0, sizeof(Counters)))) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(counters_, sizeof(Counters)); }

  Counters& counters() const { return *counters_; }
  Handle handle() const { return file_.handle(); }

  // Throws if the record can no longer complete.
  bool reached(uint64_t record) const {
    if (counters_->completed >= record) return true;
    const pid_t recorder = counters_->recorder;
    if (is_running(recorder)) return false;
    if (counters_->completed >= record) return true;
    fail(ErrorCode::kUnavailable, "process ", recorder,
         " ended before the work that it recorded in an interprocess event was done");
  }

 private:
  MemoryFile file_;
  Counters* counters_;
};

MemoryFile attach(std::string_view bytes) {
  Handle handle{};
  std::memcpy(&handle, bytes.data(), sizeof(handle));
  if (std::optional<MemoryFile> file = MemoryFile::open(handle)) return std::move(*file);
  fail(
      ErrorCode::kNotFound,
      "the handle names no interprocess event. Its process must keep the event until it is opened");
}

class HostSharedEvent final : public SharedEvent {
 public:
  explicit HostSharedEvent(std::shared_ptr<Mapping> mapping) : mapping_(std::move(mapping)) {}

  std::string handle() override {
    const Handle handle = mapping_->handle();
    std::string bytes(kHandleBytes, '\0');
    std::memcpy(bytes.data(), &handle, sizeof(handle));
    return bytes;
  }

  void record_on(Stream& stream) override {
    mapping_->counters().recorder = getpid();
    const auto complete = [mapping = mapping_, record = ++mapping_->counters().recorded] {
      std::atomic<uint64_t>& completed = mapping->counters().completed;
      for (uint64_t seen = completed; seen < record;) completed.compare_exchange_weak(seen, record);
    };
    if (stream.query()) return complete();
    stream.as_host()->launch("record_event", complete);
  }

  void hold_back(Stream& stream) override {
    const uint64_t record = mapping_->counters().recorded;
    if (mapping_->reached(record)) return;
    stream.as_host()->queue()->push("wait_event", [mapping = mapping_, record] {
      while (!mapping->reached(record) && phase() == Phase::kRunning) sleep_in_task(kPoll);
    });
  }

  bool query() override { return mapping_->reached(mapping_->counters().recorded); }

  void wait(Timeout timeout) override {
    const uint64_t record = mapping_->counters().recorded;
    wait_interruptibly(timeout, [&](Clock::time_point until) {
      while (!mapping_->reached(record)) {
        if (Clock::now() >= until) return false;
        std::this_thread::sleep_for(kPoll);
      }
      return true;
    });
  }

 private:
  std::shared_ptr<Mapping> mapping_;
};

}  // namespace

std::unique_ptr<SharedEvent> make_host_shared_event(std::string_view handle) {
  return std::make_unique<HostSharedEvent>(
      std::make_shared<Mapping>(handle.empty() ? MemoryFile(sizeof(Counters)) : attach(handle)));
}

}  // namespace anynpu
