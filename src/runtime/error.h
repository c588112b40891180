#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "runtime/export.h"
#include "runtime/text.h"

namespace anynpu {

// The two halves of torch_npu's error codes: ERR01003 is kOps and kValue.
enum class ErrorDomain : uint8_t { kPta = 0, kOps = 1, kDist = 2, kGraph = 3, kProf = 4 };

enum class ErrorCode : uint8_t {
  kParam = 1,
  kType = 2,
  kValue = 3,
  kPointer = 4,
  kInternal = 5,
  kMemory = 6,
  kNotSupported = 7,
  kNotFound = 8,
  kUnavailable = 9,
  kSystemCall = 10,
  kTimeout = 11,
  kAcl = 100,
};

// The line that ends torch_npu's error messages. Empty under TORCH_NPU_COMPACT_ERROR_OUTPUT=1.
ANYNPU_API std::string error_suffix(ErrorDomain domain, ErrorCode code);

// Every failure of ours. what() ends with the code, so PyTorch needs no translation; the C API
// maps code() to a status and reports message().
class ANYNPU_API Error : public std::runtime_error {
 public:
  Error(ErrorDomain domain, ErrorCode code, const std::string& message);

  ErrorDomain domain() const { return domain_; }
  ErrorCode code() const { return code_; }
  std::string message() const { return {what(), message_size_}; }

 private:
  ErrorDomain domain_;
  ErrorCode code_;
  size_t message_size_;
};

// For the runtime and the backend. Operators fail through ops::Call, which adds their name.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(ErrorDomain::kPta, code, concat(parts...));
}

}  // namespace anynpu
