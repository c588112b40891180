#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

#include "runtime/export.h"
#include "runtime/faults.h"
#include "runtime/stream.h"

// How a kernel tells of bad data, such as an index that is out of range, without stopping the
// device or making the host wait.
namespace anynpu {

// The process's status words, in memory that the host and all GPUs can reach. Only a report writes
// to it. It has plain integers, as two kinds of processor update them.
struct StatusTable {
  struct Origin {
    Launch launch;
    std::string_view op;
    std::string_view rule;
  };
  struct Word {
    uint64_t holder;  // The serial number of a launch, or 0.
    uint64_t written;
    Origin origin;
    int64_t value;
    int64_t bound;
  };
  static constexpr uint64_t kWords = 1024;

  uint64_t fresh;    // A word has been written since the host last looked.
  uint64_t exiting;  // Tells kernels that only pass time to end.
  std::array<Word, kWords> words;
};

// A kernel carries one in its struct, calls it for bad data, and then goes on without touching
// memory that is not its own. A default-constructed one does nothing.
class Reporter {
 public:
  Reporter() = default;
  Reporter(StatusTable& table, const StatusTable::Origin& origin)
      : table_(&table), origin_(origin) {}

  // Any number of threads may call this. The first report counts.
  ANYNPU_HOST_DEVICE void operator()(int64_t value, int64_t bound) const {
    if (table_ == nullptr) return;
    const uint64_t serial = origin_.launch.serial;
    uint64_t holder = 0;
    StatusTable::Word* word = nullptr;
    // If many words in a row are taken, plenty of errors are about to be raised.
    for (uint64_t at = serial; at - serial < 16; ++at) {
      word = &table_->words[at % StatusTable::kWords];
      holder = claim(word->holder, serial);
      if (holder == 0 || holder == serial) break;
    }
    if (holder != 0) return;
    word->origin = origin_;
    word->value = value;
    word->bound = bound;
    publish(word->written);
    publish(table_->fresh);
  }

 private:
  // Returns what the word held, and takes it if that is 0.
  ANYNPU_HOST_DEVICE static uint64_t claim(uint64_t& holder, uint64_t serial) {
#ifdef __CUDA_ARCH__
    const uint64_t seen = *static_cast<volatile uint64_t*>(&holder);
    return seen != 0 ? seen : atomicCAS(reinterpret_cast<unsigned long long*>(&holder), 0, serial);
#else
    uint64_t seen = std::atomic_ref(holder).load();
    if (seen == 0) std::atomic_ref(holder).compare_exchange_strong(seen, serial);
    return seen;
#endif
  }

  ANYNPU_HOST_DEVICE static void publish(uint64_t& flag) {
#ifdef __CUDA_ARCH__
    __threadfence_system();
    *static_cast<volatile uint64_t*>(&flag) = 1;
#else
    std::atomic_ref(flag).store(1);
#endif
  }

  StatusTable* table_ = nullptr;
  StatusTable::Origin origin_;
};

// For a kernel that is about to be launched on `stream`. Its report becomes the error "op: rule",
// with `{value}` and `{bound}` filled in, at the next wait that depends on it; on the host engine,
// at once if it ran on the caller. Both strings are in static storage.
ANYNPU_API Reporter make_reporter(Stream& stream, std::string_view op, std::string_view rule);

// The same error, for code that finds bad data on the host.
ANYNPU_API Error reported_error(std::string_view op, std::string_view rule, int64_t value,
                                int64_t bound);

// Made on first use, with the help of that device.
ANYNPU_API StatusTable& status_table(int device);

// Reports are fresh until collect_reports() has made faults of them.
ANYNPU_API bool has_fresh_reports() noexcept;
void collect_reports();

void tell_kernels_of_exit(bool exiting);

}  // namespace anynpu
