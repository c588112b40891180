#include "runtime/host/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "runtime/host/parallel.h"

namespace anynpu {
namespace {

// A page that is not resident may be in swap or in a file. Only private anonymous memory takes
// MADV_FREE, and only that is zero after MADV_DONTNEED.
bool discard_pages(char* start, size_t bytes) {
  return madvise(start, bytes, MADV_FREE) == 0 && madvise(start, bytes, MADV_DONTNEED) == 0;
}

// Resident pages are written, which is cheaper than faulting them in again.
void zero_pages(char* start, size_t count, size_t page) {
  std::array<unsigned char, 4096> states{};
  const auto is_resident = [](unsigned char state) { return (state & 1U) != 0; };
  while (count > 0) {
    const std::span batch = std::span(states).first(std::min(count, states.size()));
    if (mincore(start, batch.size() * page, batch.data()) != 0) std::ranges::fill(batch, 1);
    for (auto run = batch.begin(); run != batch.end();) {
      const bool resident = is_resident(*run);
      const auto end = std::find_if(
          run, batch.end(), [&](unsigned char state) { return is_resident(state) != resident; });
      const size_t bytes = static_cast<size_t>(end - run) * page;
      if (resident || !discard_pages(start, bytes)) std::memset(start, 0, bytes);
      start += bytes;
      run = end;
    }
    count -= batch.size();
  }
}

// Writing one byte would make the system back a whole huge page.
void zero_part_of_page(std::span<char> bytes) {
  if (std::ranges::any_of(bytes, [](char byte) { return byte != 0; })) std::ranges::fill(bytes, 0);
}

}  // namespace

void zero_bytes(void* start, size_t bytes) {
  if (bytes < kLazyZeroBytes) {
    std::memset(start, 0, bytes);
    return;
  }
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const std::span all(static_cast<char*>(start), bytes);
  const size_t head = (page - (reinterpret_cast<uintptr_t>(start) % page)) % page;
  const size_t pages = (bytes - head) / page;
  parallel_for(static_cast<int64_t>(pages), static_cast<int64_t>(kLazyZeroBytes / page),
               [&](int64_t begin, int64_t end) {
                 zero_pages(all.data() + head + (begin * page), end - begin, page);
               });
  zero_part_of_page(all.first(head));
  zero_part_of_page(all.subspan(head + (pages * page)));
}

}  // namespace anynpu
