#pragma once

#include <mutex>

#include "runtime/export.h"

namespace anynpu {

// A mutex that is never held across fork(), so that a child can still free what it inherited.
// It must never be destroyed, and no other one may be locked or created while it is held.
class ANYNPU_API ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
};

// A value behind a ForkSafeMutex. Create it with `new`: it has to outlive static destructors.
template <class T>
struct Guarded {
  ForkSafeMutex mutex;
  T value;
};

}  // namespace anynpu
