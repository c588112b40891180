#include "runtime/faults.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <optional>

#include "runtime/fork.h"
#include "runtime/status.h"

namespace anynpu {
namespace {

// A stream that fails again and again, and is never waited for, must not fill the memory.
constexpr size_t kMaxFaults = 1024;

struct Fault {
  uint64_t source;
  Error error;
  pid_t process;
  uint64_t thrown_at = UINT64_MAX;
};
using Faults = std::multimap<uint64_t, Fault>;  // By serial number.

std::atomic<uint64_t> g_serial{0};
std::atomic<bool> g_has_faults{false};

// The latest that have been thrown. Guarded like the others.
Faults& thrown_faults() {
  static auto* const thrown = new Faults;
  return *thrown;
}

void change_faults(const std::function<void(Faults&)>& change) {
  static auto* const faults = new Guarded<Faults>;
  const std::scoped_lock lock(faults->mutex);
  change(faults->value);
  g_has_faults = !faults->value.empty();
}

bool includes(const Past& past, Launch launch) {
  const auto covers = [&](const Launch& last) {
    return last.source == launch.source && last.serial >= launch.serial;
  };
  return covers(past.own) || (past.others && std::ranges::any_of(*past.others, covers));
}

}  // namespace

uint64_t new_source() noexcept { return ++g_serial; }

Launch new_launch(uint64_t source) noexcept { return {.source = source, .serial = ++g_serial}; }

Past Lineage::past() const {
  const std::scoped_lock lock(mutex_);
  return {.own = {.source = source_, .serial = g_serial}, .others = others_};
}

void Lineage::follow(const Past& earlier) {
  if (earlier.own.source == 0 || earlier.own.source == source_) return;
  const std::scoped_lock lock(mutex_);
  std::vector<Launch> merged = others_ ? *others_ : std::vector<Launch>();
  const auto merge = [&](const Launch& last) {
    const auto known = std::ranges::find(merged, last.source, &Launch::source);
    if (known == merged.end()) return merged.push_back(last);
    known->serial = std::max(known->serial, last.serial);
  };
  merge(earlier.own);
  if (earlier.others) std::ranges::for_each(*earlier.others, merge);
  others_ = std::make_shared<const std::vector<Launch>>(std::move(merged));
}

void Lineage::forget(const Past& settled) {
  if (!settled.others) return;
  const std::scoped_lock lock(mutex_);
  if (others_ == settled.others) others_.reset();
}

void post_fault(Launch launch, const Error& error, bool excused) {
  change_faults([&](Faults& faults) {
    const bool is_full = faults.size() >= kMaxFaults;
    const auto stands_for_it = [&](const Faults::value_type& entry) {
      return entry.second.source == launch.source && (is_full || entry.first == launch.serial);
    };
    if (std::ranges::any_of(faults, stands_for_it)) return;
    faults.emplace(launch.serial, Fault{launch.source, error, excused ? 0 : getpid()});
  });
}

void withdraw_fault(Launch launch) {
  change_faults([&](Faults& faults) { faults.erase(launch.serial); });
}

// In this order, as reports count as fresh until they have been posted.
bool any_fault() noexcept { return has_fresh_reports() || g_has_faults; }

void throw_faults(const Past& done) {
  if (!any_fault()) return;
  collect_reports();
  std::optional<Error> first;
  change_faults([&](Faults& faults) {
    std::erase_if(faults, [&](const Faults::value_type& entry) {
      if (!includes(done, {.source = entry.second.source, .serial = entry.first})) return false;
      if (!first) first = entry.second.error;
      if (thrown_faults().size() >= kMaxFaults) thrown_faults().erase(thrown_faults().begin());
      thrown_faults().insert(entry)->second.thrown_at = ++g_serial;
      return true;
    });
  });
  if (first) throw Error(*first);
}

std::optional<Error> find_fault(const Past& done) {
  collect_reports();
  std::optional<Error> first;
  change_faults([&](Faults& faults) {
    for (const Faults* kind : {&thrown_faults(), &faults}) {
      for (const auto& [serial, fault] : *kind) {
        if (first || fault.thrown_at <= done.own.serial) continue;
        if (includes(done, {.source = fault.source, .serial = serial})) first = fault.error;
      }
    }
  });
  return first;
}

std::vector<Error> take_own_faults() {
  collect_reports();
  std::vector<Error> errors;
  change_faults([&](Faults& faults) {
    for (const auto& [serial, fault] : faults) {
      if (fault.process == getpid()) errors.push_back(fault.error);
    }
    faults.clear();
  });
  return errors;
}

}  // namespace anynpu
