#include "runtime/sanitizer/page_guard.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <csignal>
#include <functional>
#include <map>
#include <utility>

#include "runtime/fork.h"

namespace anynpu::sanitizer {
namespace {

struct Owned {
  std::vector<GuardedRange> ranges;  // The readable ones first.
  bool some_lifted = false;
};

struct Guards {
  std::map<const void*, Owned> owners;
  FaultHandler handler = nullptr;
  const void* last_stranger = nullptr;
  struct sigaction earlier{};
};

Guarded<Guards>& guards() {
  static auto* const all = new Guarded<Guards>;
  return *all;
}

void protect(const GuardedRange& range, int rights) {
  mprotect(std::bit_cast<void*>(range.begin), range.end - range.begin, rights);
}

// Another thread may just have lifted the guard, so a fault is only passed on when it recurs.
void pass_on(Guards& state, const siginfo_t& fault) {
  if (fault.si_code > 0 && fault.si_addr != nullptr &&
      std::exchange(state.last_stranger, fault.si_addr) != fault.si_addr) {
    return;
  }
  sigaction(SIGSEGV, &state.earlier, nullptr);
  state.earlier = {};  // It may lead back here.
}

void on_fault(int /*signal*/, siginfo_t* fault, void* /*context*/) {
  const int saved_errno = errno;
  const auto address = reinterpret_cast<int64_t>(fault->si_addr);
  bool was_readable = true;
  FaultHandler handler = nullptr;
  {
    const std::scoped_lock lock(guards().mutex);
    Guards& state = guards().value;
    for (auto& [owner, owned] : state.owners) {
      for (const GuardedRange& range : owned.ranges) {
        if (address < range.begin || address >= range.end) continue;
        owned.some_lifted = true;
        was_readable &= range.readable;
        handler = state.handler;
        protect(range, PROT_READ | PROT_WRITE);
      }
    }
    if (handler == nullptr) pass_on(state, *fault);
  }
  if (fault->si_code <= 0) raise(SIGSEGV);  // It was sent, and will not recur by itself.
  if (handler != nullptr) handler(fault->si_addr, was_readable);
  errno = saved_errno;
}

// Anyone may have installed a handler since the last time, as Python's faulthandler does.
void install_handler(Guards& state) {
  struct sigaction ours{};
  ours.sa_sigaction = &on_fault;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER;
  struct sigaction earlier{};
  sigaction(SIGSEGV, &ours, &earlier);
  if (earlier.sa_sigaction != &on_fault) state.earlier = earlier;
}

}  // namespace

void guard_pages(const void* owner, std::vector<GuardedRange> ranges, FaultHandler handler) {
  std::stable_partition(ranges.begin(), ranges.end(), std::mem_fn(&GuardedRange::readable));
  const std::scoped_lock lock(guards().mutex);
  Guards& state = guards().value;
  state.handler = handler;
  Owned& owned = state.owners[owner];
  if (ranges != owned.ranges || owned.some_lifted) {
    if (!ranges.empty()) install_handler(state);
    for (const GuardedRange& old : owned.ranges) protect(old, PROT_READ | PROT_WRITE);
    for (const GuardedRange& range : ranges) protect(range, range.readable ? PROT_READ : PROT_NONE);
    owned = {.ranges = std::move(ranges)};
  }
  if (owned.ranges.empty()) state.owners.erase(owner);
}

}  // namespace anynpu::sanitizer
