#include "runtime/host/memory_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <utility>

#include "runtime/error.h"

namespace anynpu {
namespace {

MemoryFile::Handle create() {
  std::random_device random;
  const uint64_t token = uint64_t{random()} << 32 | random();
  const int descriptor = memfd_create(concat("anynpu-", token).c_str(), MFD_CLOEXEC);
  if (descriptor < 0) fail_to_share("memfd_create");
  return {.token = token, .process = getpid(), .descriptor = descriptor};
}

}  // namespace

MemoryFile::MemoryFile(uint64_t bytes) : MemoryFile(create()) {
  if (ftruncate(descriptor(), static_cast<off_t>(bytes)) != 0) fail_to_share("ftruncate");
}

// The descriptor may name any other file by now, so it is pinned and looked at before its use.
std::optional<MemoryFile> MemoryFile::open(const Handle& handle) {
  const std::string theirs = concat("/proc/", handle.process, "/fd/", handle.descriptor);
  const int pinned = ::open(theirs.c_str(), O_PATH | O_CLOEXEC);
  if (pinned < 0) return std::nullopt;
  const std::string path = concat("/proc/self/fd/", pinned);
  std::error_code error;
  const std::string name = std::filesystem::read_symlink(path, error);
  const bool is_it = name.substr(0, name.find(' ')) == concat(kNamePrefix, handle.token);
  const int descriptor = is_it ? ::open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
  close(pinned);
  if (descriptor < 0) return std::nullopt;
  return MemoryFile(Handle{.token = handle.token, .process = getpid(), .descriptor = descriptor});
}

MemoryFile::MemoryFile(MemoryFile&& other) noexcept : handle_(other.handle_) {
  other.handle_.descriptor = -1;
}

MemoryFile::~MemoryFile() {
  if (descriptor() >= 0) close(descriptor());
}

void* MemoryFile::map(uint64_t offset, size_t bytes, void* at) const {
  void* address =
      mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (at != nullptr ? MAP_FIXED : 0),
           descriptor(), static_cast<off_t>(offset));
  if (address == MAP_FAILED) fail_to_share("mmap");
  return address;
}

void fail_to_share(std::string_view call) {
  const std::string reason = std::system_category().message(errno);
  fail(ErrorCode::kSystemCall, "cannot share memory between processes: ", call, ": ", reason);
}

}  // namespace anynpu
