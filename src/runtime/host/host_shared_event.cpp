// The event is two counters in a memory file. Others open that through /proc, so nothing is left
// behind by a process that is killed.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "runtime/error.h"
#include "runtime/exit.h"
#include "runtime/host/host_stream.h"
#include "runtime/shared_event.h"
#include "runtime/wait.h"

namespace anynpu {
namespace {

constexpr const char* kFileName = "anynpu-event-1";
constexpr auto kPoll = std::chrono::microseconds(100);

struct Counters {
  uint64_t token;  // Tells this event from a later one under the same descriptor.
  std::atomic<uint64_t> recorded;
  std::atomic<uint64_t> completed;
  std::atomic<pid_t> recorder;
};

struct Handle {
  uint64_t token;
  pid_t process;
  int descriptor;
};

bool is_running(pid_t process) {
  std::string status;
  std::getline(std::ifstream(concat("/proc/", process, "/stat")), status);
  const size_t name_end = status.rfind(") ");
  return name_end != std::string::npos && status[name_end + 2] != 'Z';
}

class Mapping {
 public:
  // Takes the descriptor, or the -1 of a call that failed.
  explicit Mapping(int descriptor) : descriptor_(descriptor) {
    void* address = MAP_FAILED;
    if (descriptor >= 0 && ftruncate(descriptor, sizeof(Counters)) == 0) {
      address = mmap(nullptr, sizeof(Counters), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    }
    if (address == MAP_FAILED) {
      const std::string reason = std::system_category().message(errno);
      if (descriptor >= 0) close(descriptor);
      fail(ErrorCode::kSystemCall, "cannot map an interprocess event: ", reason);
    }
    counters_ = static_cast<Counters*>(address);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    munmap(counters_, sizeof(Counters));
    close(descriptor_);
  }

  Counters& counters() const { return *counters_; }
  Handle handle() const { return {counters_->token, getpid(), descriptor_}; }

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
  int descriptor_;
  Counters* counters_ = nullptr;
};

std::shared_ptr<Mapping> create() {
  auto mapping = std::make_shared<Mapping>(memfd_create(kFileName, MFD_CLOEXEC));
  std::random_device random;
  mapping->counters().token = uint64_t{random()} << 32 | random();
  return mapping;
}

std::shared_ptr<Mapping> attach(std::string_view bytes) {
  Handle handle{};
  std::memcpy(&handle, bytes.data(), sizeof(handle));
  // The descriptor may name any other file by now, so it is pinned and looked at before its use.
  const int pinned =
      open(concat("/proc/", handle.process, "/fd/", handle.descriptor).c_str(), O_PATH | O_CLOEXEC);
  const std::string path = concat("/proc/self/fd/", pinned);
  std::error_code error;
  const bool is_event =
      std::filesystem::read_symlink(path, error).string().starts_with(concat("/memfd:", kFileName));
  const int descriptor = is_event ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
  if (pinned >= 0) close(pinned);
  if (descriptor >= 0) {
    auto mapping = std::make_shared<Mapping>(descriptor);
    if (mapping->counters().token == handle.token) return mapping;
  }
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
  return std::make_unique<HostSharedEvent>(handle.empty() ? create() : attach(handle));
}

}  // namespace anynpu
