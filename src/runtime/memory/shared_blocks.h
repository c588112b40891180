#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "runtime/export.h"
#include "runtime/host/memory_file.h"

// The host engine's form of device IPC. When a block is first sent, the pages of its segment are
// replaced by those of a memory file, at the same address. So nothing that points there can tell.
namespace anynpu {

// What a receiver needs to open a block.
struct BlockReference {
  MemoryFile::Handle file;
  uint64_t address;
  uint64_t bytes;
  uint64_t ticket;  // Stands for this one sending.
};

// Bytes of a DeviceMemory that other processes may see. Thread-safe.
class ANYNPU_API SharedBlock {
 public:
  // `owner` keeps the bytes from reuse. It is kept until this is gone, each reference has been
  // opened or declined, and the receivers have dropped what they opened, or ended.
  SharedBlock(void* address, size_t bytes, std::shared_ptr<void> owner);
  SharedBlock(const SharedBlock&) = delete;
  SharedBlock& operator=(const SharedBlock&) = delete;
  ~SharedBlock();

  BlockReference send();

  struct Loan;

 private:
  std::unique_ptr<Loan> loan_;
};

// For the receiver. The sender must be running until it has made one of these two calls.
ANYNPU_API std::shared_ptr<void> open_block(const BlockReference& reference);
ANYNPU_API void decline_block(const BlockReference& reference);

// Lets go of the owners that no process needs any more. It also happens now and then by itself.
ANYNPU_API void collect_shared_blocks();

// Call before a segment is given back to the system. Takes no lock.
void unshare_segment(void* segment, size_t bytes) noexcept;

}  // namespace anynpu
