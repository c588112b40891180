#include "runtime/error.h"

#include <unistd.h>

#include <array>
#include <ctime>
#include <iomanip>

#include "runtime/devices.h"

namespace anynpu {
namespace {

const char* text_of(ErrorCode code) {
  using enum ErrorCode;
  switch (code) {
    case kParam: return "invalid parameter";
    case kType: return "invalid type";
    case kValue: return "invalid value";
    case kPointer: return "invalid pointer";
    case kInternal: return "internal error";
    case kMemory: return "memory error";
    case kNotSupported: return "feature not supported";
    case kNotFound: return "resource not found";
    case kUnavailable: return "resource unavailable";
    case kSystemCall: return "system call failed";
    case kTimeout: return "timeout error";
    case kAcl: return "call acl api failed";
  }
  return "unknown error";
}

}  // namespace

std::string error_suffix(ErrorDomain domain, ErrorCode code) {
  if (environment("TORCH_NPU_COMPACT_ERROR_OUTPUT") == "1") return {};
  constexpr std::array kDomains{"PTA", "OPS", "DIST", "GRAPH", "PROF"};
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  const int device = is_initialized() ? current_device() : -1;
  const int64_t rank = parse_int(environment("RANK").value_or("")).value_or(-1);
  const int number = (static_cast<int>(domain) * 1000) + static_cast<int>(code);
  return concat("\n[ERROR] ", std::put_time(&local, "%Y-%m-%d-%H:%M:%S"), " (PID:", getpid(),
                ", Device:", device, ", RankID:", rank, ") ERR", std::setfill('0'), std::setw(5),
                number, ' ', kDomains.at(static_cast<size_t>(domain)), ' ', text_of(code));
}

Error::Error(ErrorDomain domain, ErrorCode code, const std::string& message)
    : std::runtime_error(message + error_suffix(domain, code)),
      domain_(domain),
      code_(code),
      message_size_(message.size()) {}

}  // namespace anynpu
