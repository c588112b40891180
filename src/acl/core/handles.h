#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "runtime/export.h"

// The objects behind the C API's opaque pointers. A handle is a number that is never given out
// twice, so a destroyed or made-up one is always noticed. An object's type names its handle's C
// type in `kKind`. Thread-safe.
namespace anynpu::acl {

ANYNPU_API void* add_object(std::string_view kind, std::shared_ptr<void> object);

// Throws ErrorCode::kPointer for null, and kParam unless `handle` is live and of this kind.
ANYNPU_API std::shared_ptr<void> find_object(std::string_view kind, std::string_view argument,
                                             const void* handle, bool remove);

ANYNPU_API bool is_live(const void* handle);

template <class T, class... Arguments>
void* create(Arguments&&... arguments) {
  return add_object(T::kKind, std::make_shared<T>(std::forward<Arguments>(arguments)...));
}

template <class T>
std::shared_ptr<T> find(std::string_view argument, const void* handle) {
  return std::static_pointer_cast<T>(find_object(T::kKind, argument, handle, /*remove=*/false));
}

// Ends the handle. The object lasts while somebody holds it.
template <class T>
std::shared_ptr<T> take(std::string_view argument, const void* handle) {
  return std::static_pointer_cast<T>(find_object(T::kKind, argument, handle, /*remove=*/true));
}

}  // namespace anynpu::acl
