#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string_view>

namespace anynpu {

// A file in memory. Other processes of this user open it through /proc, so it needs no room in
// /dev/shm, and a process that is killed leaves nothing behind.
class MemoryFile {
 public:
  // Names the file for as long as this object lives.
  struct Handle {
    uint64_t token;
    pid_t process;
    int descriptor;
  };

  static constexpr std::string_view kNamePrefix = "/memfd:anynpu-";

  explicit MemoryFile(uint64_t bytes);
  // Nothing if the handle names no such file any more.
  static std::optional<MemoryFile> open(const Handle& handle);

  MemoryFile(MemoryFile&& other) noexcept;
  ~MemoryFile();

  const Handle& handle() const { return handle_; }
  int descriptor() const { return handle_.descriptor; }

  // The mapping lasts until munmap(). Given `at`, it replaces the pages that are there.
  void* map(uint64_t offset, size_t bytes, void* at = nullptr) const;

 private:
  explicit MemoryFile(const Handle& handle) : handle_(handle) {}

  Handle handle_;
};

// Throws with the reason in errno.
[[noreturn]] void fail_to_share(std::string_view call);

}  // namespace anynpu
