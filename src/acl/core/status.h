#pragma once

#include <stdexcept>
#include <string_view>

#include "aclnn/acl_meta.h"
#include "runtime/error.h"
#include "runtime/export.h"

// The edge of the C API, where exceptions become statuses.
namespace anynpu::acl {

// What one C function returns for each kind of Error.
struct Statuses {
  int null;      // ErrorCode::kPointer
  int invalid;   // kType, and kParam: a handle or address that is of no use.
  int shape;     // ops::ShapeError
  int value;     // kValue
  int internal;  // The rest.
};

inline constexpr Statuses kRuntimeStatuses{ACL_ERROR_INVALID_PARAM, ACL_ERROR_INVALID_PARAM,
                                           ACL_ERROR_INVALID_PARAM, ACL_ERROR_INVALID_PARAM,
                                           ACL_ERROR_INTERNAL_ERROR};

constexpr Statuses aclnn_statuses(int bad_shape, int bad_value) {
  return {ACLNN_ERR_PARAM_NULLPTR, ACLNN_ERR_PARAM_INVALID, bad_shape, bad_value,
          ACLNN_ERR_RUNTIME_ERROR};
}

// Operators differ in what they return for a bad shape or attribute.
inline constexpr Statuses kParamInvalid =
    aclnn_statuses(ACLNN_ERR_PARAM_INVALID, ACLNN_ERR_PARAM_INVALID);
inline constexpr Statuses kTilingError =
    aclnn_statuses(ACLNN_ERR_INNER_TILING_ERROR, ACLNN_ERR_INNER_TILING_ERROR);
inline constexpr Statuses kInvalidShapeOrTilingError =
    aclnn_statuses(ACLNN_ERR_PARAM_INVALID, ACLNN_ERR_INNER_TILING_ERROR);

// A failure that has a status of its own.
class ANYNPU_API StatusError : public std::runtime_error {
 public:
  template <class... Parts>
  explicit StatusError(int status, const Parts&... parts)
      : std::runtime_error(concat(parts...)), status_(status) {}

  int status() const { return status_; }

 private:
  int status_;
};

// Keeps the message of the exception being handled for recent_error(), and returns its status.
ANYNPU_API int report_exception(std::string_view function, const Statuses& statuses) noexcept;
ANYNPU_API const char* recent_error() noexcept;

// Runs the body of a C function that returns a status.
template <class Body>
int guard(std::string_view function, const Statuses& statuses, const Body& body) noexcept {
  try {
    body();
    return ACL_SUCCESS;
  } catch (...) {
    return report_exception(function, statuses);
  }
}

template <class Body>
aclError guard(std::string_view function, const Body& body) noexcept {
  return guard(function, kRuntimeStatuses, body);
}

// Runs the body of a C function that returns a pointer, or null on failure.
template <class Body>
auto guard_pointer(std::string_view function, const Body& body) noexcept {
  decltype(body()) result = nullptr;
  guard(function, [&] { result = body(); });
  return result;
}

template <class T>
T* not_null(std::string_view argument, T* pointer) {
  if (pointer == nullptr) fail(ErrorCode::kPointer, argument, " must not be null");
  return pointer;
}

// Stores `make(arguments...)` in a result parameter, and makes nothing if that is null.
template <class T, class Make, class... Arguments>
void store(std::string_view argument, T* result, const Make& make, Arguments... arguments) {
  not_null(argument, result);
  *result = make(arguments...);
}

}  // namespace anynpu::acl
