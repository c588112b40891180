#include "acl/core/status.h"

#include <array>
#include <cstdio>
#include <new>

#include "ops/core/call.h"

namespace anynpu::acl {
namespace {

// Of fixed size, so that it needs no memory to report a lack of it, and outlives destructors.
thread_local std::array<char, 1024> t_message{};

int report(std::string_view function, std::string_view message, int status) {
  // Operators put their name first themselves.
  if (message.starts_with(function) && message.substr(function.size()).starts_with(": ")) {
    message.remove_prefix(function.size() + 2);
  }
  std::snprintf(t_message.data(), t_message.size(), "%.*s: %.*s", static_cast<int>(function.size()),
                function.data(), static_cast<int>(message.size()), message.data());
  return status;
}

int status_of(ErrorCode code, const Statuses& statuses) {
  switch (code) {
    case ErrorCode::kPointer: return statuses.null;
    case ErrorCode::kParam:
    case ErrorCode::kType: return statuses.invalid;
    case ErrorCode::kValue:
    case ErrorCode::kNotSupported: return statuses.value;
    case ErrorCode::kMemory: return ACL_ERROR_RT_MEMORY_ALLOCATION;
    case ErrorCode::kTimeout: return ACL_ERROR_RT_STREAM_SYNC_TIMEOUT;
    default: return statuses.internal;
  }
}

}  // namespace

int report_exception(std::string_view function, const Statuses& statuses) noexcept {
  try {
    throw;
  } catch (const StatusError& error) {
    return report(function, error.what(), error.status());
  } catch (const ops::ShapeError& error) {
    return report(function, error.message(), statuses.shape);
  } catch (const Error& error) {
    return report(function, error.message(), status_of(error.code(), statuses));
  } catch (const std::bad_alloc&) {
    return report(function, "out of host memory", ACL_ERROR_BAD_ALLOC);
  } catch (const std::exception& error) {
    return report(function, error.what(), statuses.internal);
  } catch (...) {
    return report(function, "unknown error", statuses.internal);
  }
}

const char* recent_error() noexcept { return t_message.data(); }

}  // namespace anynpu::acl
