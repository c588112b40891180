#include "runtime/devices.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <vector>

#include "runtime/engine_choice.h"
#include "runtime/error.h"
#include "runtime/exit.h"
#include "runtime/findings.h"
#include "runtime/memory_setting.h"
#include "runtime/rule_table.h"

namespace anynpu {
namespace {

// Fixed at initialisation, and never destroyed.
struct Runtime {
  std::vector<int> visible;
  std::unique_ptr<Engine> engine;
};

std::atomic<Runtime*> g_runtime{nullptr};
std::atomic<bool> g_forked{false};
thread_local int t_current_device = 0;

int installed_device_count() {
  if (const std::optional<int> count = settings().devices) return *count;
  const int64_t ranks = parse_int(environment("LOCAL_WORLD_SIZE").value_or("")).value_or(1);
  return static_cast<int>(
      std::min<int64_t>(std::max<int64_t>(ranks, physical_device_count()), kMaxDevices));
}

// The ids of the installed devices that the process may use.
std::vector<int> read_visible_devices() {
  std::vector<int> ids(installed_device_count());
  std::iota(ids.begin(), ids.end(), 0);
  const std::optional<std::string> variable = environment("ASCEND_RT_VISIBLE_DEVICES");
  if (!variable) return ids;

  const std::string list = variable->substr(0, variable->find_first_not_of("0123456789,"));
  const int64_t installed = std::ssize(ids);
  ids.clear();
  for (const std::string_view entry : split(list, ',')) {
    const int64_t id = parse_int(entry).value_or(installed);
    if (id >= installed) break;
    if (!ids.empty() && id <= ids.back()) return {};
    ids.push_back(static_cast<int>(id));
  }
  return ids;
}

Runtime& initialize() {
  static Runtime* const runtime = [] {
    auto* made = new Runtime{.visible = read_visible_devices(), .engine = make_engine()};
    pthread_atfork(nullptr, nullptr, [] { g_forked = true; });
    finish_work_at_exit();
    g_runtime = made;
    return made;
  }();
  return *runtime;
}

void check_use_after_fork() {
  const std::string detail = "Cannot re-initialize NPU in forked subprocess";
  refuse(rules::kUseAfterFork, detail, ErrorDomain::kPta, ErrorCode::kUnavailable);
  // CUDA has the same limit, so there is nothing to fall back on.
  if (engine_kind() == EngineKind::kCuda) {
    fail(ErrorCode::kUnavailable, describe(rules::kUseAfterFork, detail));
  }
}

// These two stay out of check_device(), which every operator calls several times.
[[gnu::noinline]] size_t count_visible_devices() { return read_visible_devices().size(); }

[[noreturn, gnu::noinline]] void refuse_device(int64_t device, int count) {
  const std::optional<std::string> visible = environment("ASCEND_RT_VISIBLE_DEVICES");
  fail(ErrorCode::kValue, "Invalid device ID ", device, ": there ", count == 1 ? "is " : "are ",
       count, " npu device", count == 1 ? "" : "s",
       visible ? concat(" with ASCEND_RT_VISIBLE_DEVICES='", *visible, "'") : "",
       ". Set ANYNPU_DEVICES for up to ", kMaxDevices, " virtual devices");
}

}  // namespace

int device_count() {
  const Runtime* runtime = g_runtime;
  return static_cast<int>(runtime != nullptr ? runtime->visible.size() : count_visible_devices());
}

void check_device(int64_t device) {
  const int count = device_count();
  if (device < 0 || device >= count) refuse_device(device, count);
}

int installed_id(int device) { return initialize().visible.at(device); }

int physical_device(int device) { return installed_id(device) % physical_device_count(); }

int current_device() noexcept { return t_current_device; }

void set_current_device(int device) {
  check_device(device);
  t_current_device = device;
}

Engine& engine() {
  if (is_forked_child()) [[unlikely]] {
    check_use_after_fork();
  }
  return *initialize().engine;
}

bool is_initialized() noexcept { return g_runtime != nullptr; }

bool is_forked_child() noexcept { return g_forked.load(std::memory_order_relaxed); }

uint64_t device_capacity(int device) {
  check_device(device);
  const uint64_t offered = memory_setting().value_or(engine().memory_info(device).total);
  return applies(rules::kDeviceMemory) ? std::min(settings().chip.memory_bytes, offered) : offered;
}

}  // namespace anynpu
