#include "acl/core/handles.h"

#include <cstddef>
#include <cstdint>
#include <unordered_map>

#include "acl/core/status.h"
#include "runtime/fork.h"

namespace anynpu::acl {
namespace {

struct Entry {
  std::string_view kind;
  std::shared_ptr<void> object;
};

struct Table {
  // Above the addresses that a process has, so that no pointer passes for a handle.
  uintptr_t last = uintptr_t{0xAC} << 52;
  std::unordered_map<const void*, Entry> entries;
};

// Never destroyed: programs end with live objects, and destroy others from static destructors.
Guarded<Table>& table() {
  static auto* const instance = new Guarded<Table>;
  return *instance;
}

}  // namespace

void* add_object(std::string_view kind, std::shared_ptr<void> object) {
  const std::scoped_lock lock(table().mutex);
  table().value.last += alignof(std::max_align_t);
  void* handle = reinterpret_cast<void*>(table().value.last);
  table().value.entries.emplace(handle, Entry{kind, std::move(object)});
  return handle;
}

std::shared_ptr<void> find_object(std::string_view kind, std::string_view argument,
                                  const void* handle, bool remove) {
  not_null(argument, handle);
  const std::scoped_lock lock(table().mutex);
  auto& entries = table().value.entries;
  const auto found = entries.find(handle);
  if (found == entries.end()) {
    fail(ErrorCode::kParam, argument, " must be a live ", kind, ", got ", handle,
         ", which was destroyed or never created");
  }
  if (found->second.kind != kind) {
    fail(ErrorCode::kParam, argument, " must be an ", kind, ", got an ", found->second.kind);
  }
  std::shared_ptr<void> object = found->second.object;
  if (remove) entries.erase(found);
  return object;
}

bool is_live(const void* handle) {
  const std::scoped_lock lock(table().mutex);
  return table().value.entries.contains(handle);
}

}  // namespace anynpu::acl
