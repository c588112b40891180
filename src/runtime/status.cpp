#include "runtime/status.h"

#include <pthread.h>

#include <mutex>
#include <new>
#include <string>
#include <type_traits>

#include "runtime/capture.h"
#include "runtime/devices.h"
#include "runtime/exit.h"

namespace anynpu {
namespace {

static_assert(std::is_trivially_copyable_v<Reporter>);

std::atomic<StatusTable*> g_table{nullptr};
std::atomic<bool> g_collecting{false};
std::mutex g_collector;

// The parent's reports stay with the parent. A child cannot even read CUDA's pinned memory.
void restart_in_child() {
  new (&g_collector) std::mutex;
  g_collecting = false;
  if (engine_kind() == EngineKind::kCuda) g_table = nullptr;
  if (StatusTable* table = g_table; table != nullptr && table->fresh != 0) *table = {};
}

}  // namespace

Error reported_error(std::string_view op, std::string_view rule, int64_t value, int64_t bound) {
  std::string text(rule);
  for (const auto& [mark, number] : {std::pair("{value}", value), {"{bound}", bound}}) {
    for (size_t at = text.find(mark); at != std::string::npos; at = text.find(mark, at)) {
      text.replace(at, std::string_view(mark).size(), std::to_string(number));
    }
  }
  return {ErrorDomain::kOps, ErrorCode::kValue, concat(op, ": ", text)};
}

StatusTable& status_table(int device) {
  static StatusTable* const table = [device] {
    g_table = new (engine().allocate_mapped(device, sizeof(StatusTable))) StatusTable{};
    pthread_atfork(nullptr, nullptr, restart_in_child);
    finish_work_at_exit();
    return g_table.load();
  }();
  return *table;
}

Reporter make_reporter(Stream& stream, std::string_view op, std::string_view rule) {
  Capture* capture = capture_of(stream);
  const uint64_t source = capture != nullptr ? capture->source() : stream.lineage().source();
  return {status_table(stream.device()), {.launch = new_launch(source), .op = op, .rule = rule}};
}

bool has_fresh_reports() noexcept {
  StatusTable* table = g_table;
  return table != nullptr && (std::atomic_ref(table->fresh) != 0 || g_collecting);
}

void collect_reports() {
  if (!has_fresh_reports()) return;
  StatusTable& table = *g_table;
  const std::scoped_lock lock(g_collector);
  g_collecting = true;
  std::atomic_ref(table.fresh).store(0);
  for (StatusTable::Word& word : table.words) {
    if (std::atomic_ref(word.written) == 0) continue;
    post_fault(word.origin.launch,
               reported_error(word.origin.op, word.origin.rule, word.value, word.bound));
    std::atomic_ref(word.written).store(0);
    std::atomic_ref(word.holder).store(0);
  }
  g_collecting = false;
}

void tell_kernels_of_exit(bool exiting) {
  if (StatusTable* table = g_table) std::atomic_ref(table->exiting).store(exiting ? 1 : 0);
}

}  // namespace anynpu
