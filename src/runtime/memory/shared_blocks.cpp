// A process has one sparse file. It starts with a byte for each ticket, and then has each shared
// segment at its own address. A receiver locks the bytes that it maps: the kernel ends that lock
// with the mapping, even if the receiver is killed.

#include "runtime/memory/shared_blocks.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <fstream>
#include <list>
#include <mutex>

#include "runtime/error.h"
#include "runtime/host/pause.h"
#include "runtime/memory/device_memory.h"
#include "runtime/wait.h"

namespace anynpu {

struct SharedBlock::Loan {
  BlockReference block;
  std::shared_ptr<void> owner;
  std::vector<uint64_t> tickets;
};

namespace {

using Loan = SharedBlock::Loan;

constexpr uint64_t kTicketBytes = uint64_t{1} << 40;
constexpr uint64_t kFileBytes = uint64_t{1} << 58;
enum class Ticket : char { kInTransit = 0, kReceived, kWithdrawn };

struct Sender {
  MemoryFile file{kFileBytes};
  std::mutex conversion_mutex;
  std::mutex mutex;  // For the rest, and for the tickets of all loans.
  uint64_t tickets = 0;
  std::list<std::unique_ptr<Loan>> dropped;
  Clock::time_point next_collection;
};
std::atomic<Sender*> g_sender{nullptr};

off_t offset_of(uint64_t address) { return static_cast<off_t>(kTicketBytes + address); }

// A child's allocator must not hand out its parent's memory, so it gets a private view.
void leave_to_parent() {
  const Sender* parent = g_sender.exchange(nullptr);
  if (parent == nullptr) return;
  const std::string name = concat(MemoryFile::kNamePrefix, parent->file.handle().token);
  std::vector<std::pair<uint64_t, uint64_t>> ranges;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uint64_t begin = 0, end = 0;
    off_t offset = 0;
    char dash = 0;
    std::string rights;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> rights >> offset;
    if (offset == offset_of(begin) && line.find(name) != std::string::npos) {
      ranges.emplace_back(begin, end);
    }
  }
  for (const auto& [begin, end] : ranges) {
    // Without its own copy, the child would write into its parent's tensors.
    if (mmap(std::bit_cast<void*>(begin), end - begin, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED, parent->file.descriptor(), offset_of(begin)) == MAP_FAILED) {
      munmap(std::bit_cast<void*>(begin), end - begin);
    }
  }
}

Sender& sender() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, leave_to_parent);
  if (g_sender == nullptr) {
    auto* made = new Sender;
    if (Sender* none = nullptr; !g_sender.compare_exchange_strong(none, made)) delete made;
  }
  return *g_sender;
}

std::pair<uint64_t, size_t> segment_around(uint64_t address) {
  for (DeviceMemory* memory : DeviceMemory::in_use()) {
    for (const BlockCache::SegmentInfo& segment : memory->segments()) {
      const uint64_t begin = segment.blocks.front().address;
      const uint64_t end = segment.blocks.back().address + segment.blocks.back().size;
      if (address >= begin && address < end) return {begin, end - begin};
    }
  }
  fail(ErrorCode::kNotSupported, "Cannot send memory that npu did not allocate. Send a clone");
}

void convert(const MemoryFile& file, uint64_t begin, size_t bytes) {
  auto* segment = std::bit_cast<char*>(begin);
  try {
    for (size_t done = 0; done < bytes;) {
      const ssize_t written =
          pwrite(file.descriptor(), segment + done, bytes - done, offset_of(begin + done));
      if (written < 0 && errno != EINTR) fail_to_share("pwrite");
      done += std::max<ssize_t>(written, 0);
    }
    file.map(offset_of(begin), bytes, segment);
  } catch (...) {
    unshare_segment(segment, bytes);
    throw;
  }
}

Ticket read_ticket(const MemoryFile& file, uint64_t ticket) {
  Ticket state = Ticket::kInTransit;
  const bool is_read = pread(file.descriptor(), &state, 1, static_cast<off_t>(ticket)) == 1;
  return is_read ? state : Ticket::kInTransit;
}

bool write_ticket(const MemoryFile& file, uint64_t ticket, Ticket state) {
  return pwrite(file.descriptor(), &state, 1, static_cast<off_t>(ticket)) == 1;
}

bool set_lock(const MemoryFile& file, const BlockReference& block, short type) {
  const flock lock{.l_type = type,
                   .l_whence = SEEK_SET,
                   .l_start = offset_of(block.address),
                   .l_len = static_cast<off_t>(block.bytes)};
  return fcntl(file.descriptor(), F_OFD_SETLK, &lock) == 0;
}

bool try_to_end(const MemoryFile& file, const Loan& loan) {
  const auto in_transit = [&](uint64_t at) { return read_ticket(file, at) == Ticket::kInTransit; };
  if (std::ranges::any_of(loan.tickets, in_transit) || !set_lock(file, loan.block, F_WRLCK)) {
    return false;
  }
  for (const uint64_t ticket : loan.tickets) write_ticket(file, ticket, Ticket::kWithdrawn);
  set_lock(file, loan.block, F_UNLCK);
  return true;
}

void collect(Sender& own, bool only_if_due) {
  std::list<std::unique_ptr<Loan>> ended;  // Destroyed after the lock is released.
  const std::scoped_lock lock(own.mutex);
  const Clock::time_point start = Clock::now();
  if (only_if_due && start < own.next_collection) return;
  for (auto loan = own.dropped.begin(); loan != own.dropped.end();) {
    const auto current = loan++;
    if (try_to_end(own.file, **current)) ended.splice(ended.end(), own.dropped, current);
  }
  own.next_collection = start + 10 * (Clock::now() - start);
}

}  // namespace

SharedBlock::SharedBlock(void* address, size_t bytes, std::shared_ptr<void> owner) {
  Sender& own = sender();
  const auto begin = std::bit_cast<uint64_t>(address);
  const std::scoped_lock lock(own.conversion_mutex);
  if (lseek(own.file.descriptor(), offset_of(begin), SEEK_DATA) != offset_of(begin)) {
    const std::pair segment = segment_around(begin);
    while_paused([&] { convert(own.file, segment.first, segment.second); });
  }
  loan_ = std::make_unique<Loan>(
      Loan{.block = {.file = own.file.handle(), .address = begin, .bytes = bytes},
           .owner = std::move(owner)});
}

SharedBlock::~SharedBlock() {
  Sender* own = g_sender;
  if (own == nullptr || loan_->block.file.token != own->file.handle().token) return;  // Inherited.
  {
    const std::scoped_lock lock(own->mutex);
    own->dropped.push_back(std::move(loan_));
  }
  collect(*own, /*only_if_due=*/true);
}

BlockReference SharedBlock::send() {
  Sender& own = sender();
  if (loan_->block.file.token != own.file.handle().token) {
    fail(ErrorCode::kNotSupported,
         "Cannot send a tensor that the parent process sent. Send a clone");
  }
  const std::scoped_lock lock(own.mutex);
  BlockReference reference = loan_->block;
  reference.ticket = loan_->tickets.emplace_back(own.tickets++);
  return reference;
}

std::shared_ptr<void> open_block(const BlockReference& reference) {
  const std::optional<MemoryFile> file = MemoryFile::open(reference.file);
  if (!file) {
    fail(ErrorCode::kNotFound, "Cannot open an npu tensor from process ", reference.file.process,
         ", which has ended. The sender must keep running until the tensor has been received");
  }
  if (!set_lock(*file, reference, F_RDLCK) ||
      read_ticket(*file, reference.ticket) == Ticket::kWithdrawn) {
    fail(ErrorCode::kNotFound, "Cannot open an npu tensor again after its sender has freed it");
  }
  const uint64_t skipped = reference.address % static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  const size_t bytes = skipped + reference.bytes;
  std::shared_ptr<void> pages(file->map(offset_of(reference.address - skipped), bytes),
                              [bytes](void* start) { munmap(start, bytes); });
  if (!write_ticket(*file, reference.ticket, Ticket::kReceived)) fail_to_share("pwrite");
  void* const start = static_cast<char*>(pages.get()) + skipped;
  return {std::move(pages), start};
}

void decline_block(const BlockReference& reference) {
  const std::optional<MemoryFile> file = MemoryFile::open(reference.file);
  if (file && read_ticket(*file, reference.ticket) == Ticket::kInTransit) {
    write_ticket(*file, reference.ticket, Ticket::kReceived);
  }
}

void collect_shared_blocks() {
  if (Sender* own = g_sender) collect(*own, /*only_if_due=*/false);
}

void unshare_segment(void* segment, size_t bytes) noexcept {
  if (const Sender* own = g_sender) {
    fallocate(own->file.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              offset_of(std::bit_cast<uint64_t>(segment)), static_cast<off_t>(bytes));
  }
}

}  // namespace anynpu
