#include "acl/core/objects.h"

#include <algorithm>
#include <cstddef>
#include <span>

#include "acl/core/handles.h"
#include "acl/core/status.h"

using namespace anynpu;
using namespace anynpu::acl;

namespace {

struct ScalarObject {
  static constexpr std::string_view kKind = "aclScalar";
  aclDataType type;
  std::vector<std::byte> bytes;
};

struct FloatArrayObject : std::vector<float> {
  static constexpr std::string_view kKind = "aclFloatArray";
  using vector::vector;
};

struct BoolArrayObject : std::vector<bool> {
  static constexpr std::string_view kKind = "aclBoolArray";
  using vector::vector;
};

struct TensorListObject : std::vector<const aclTensor*> {
  static constexpr std::string_view kKind = "aclTensorList";
  using Member = TensorObject;
  using vector::vector;
};

struct ScalarListObject : std::vector<const aclScalar*> {
  static constexpr std::string_view kKind = "aclScalarList";
  using Member = ScalarObject;
  using vector::vector;
};

template <class T>
concept List = requires { typename T::Member; };

template <class T>
std::span<const T> checked_span(std::string_view argument, const T* values, uint64_t size) {
  constexpr uint64_t kMaxSize = uint64_t{1} << 32;
  if (size > kMaxSize) fail(ErrorCode::kValue, argument, " can have 2^32 entries, got ", size);
  return {size > 0 ? not_null(argument, values) : nullptr, size};
}

template <class Handle, class Object, class T>
Handle* create_array(std::string_view function, const T* value, uint64_t size) {
  return guard_pointer(function, [&] {
    const std::span<const T> values = checked_span("value", value, size);
    if constexpr (List<Object>) {
      for (const T member : values) {
        if (member != nullptr) find<typename Object::Member>("each member", member);
      }
    }
    return static_cast<Handle*>(create<Object>(values.begin(), values.end()));
  });
}

template <class Object>
aclnnStatus destroy(std::string_view function, const void* handle) {
  if (handle == nullptr) return ACLNN_SUCCESS;
  return guard(function, kParamInvalid, [&] {
    const std::shared_ptr<Object> object = take<Object>("the argument", handle);
    if constexpr (List<Object>) {
      const auto gone = std::ranges::count_if(*object, [](const void* member) {
        const bool live = is_live(member);
        if (live) take<typename Object::Member>("each member", member);
        return member != nullptr && !live;
      });
      if (gone > 0) fail(ErrorCode::kParam, gone, " of the list's members were destroyed already");
    }
  });
}

ops::Strides strides_of(const ops::Shape& shape, const int64_t* given) {
  ops::Strides strides{};
  int64_t contiguous = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = given != nullptr ? given[axis] : contiguous;
    contiguous *= shape[axis];
  }
  return strides;
}

}  // namespace

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t* stride, int64_t offset, aclFormat format,
                           const int64_t* storageDims, uint64_t storageDimsNum, void* tensorData) {
  return guard_pointer(__func__, [&] {
    const ops::Shape shape(checked_span("viewDims", viewDims, viewDimsNum));
    View view{dataType, format, shape, strides_of(shape, stride), offset};
    if (storageDimsNum > 0) {
      view.storage_elements =
          ops::Shape(checked_span("storageDims", storageDims, storageDimsNum)).numel();
    }
    return static_cast<aclTensor*>(create<TensorObject>(view, tensorData));
  });
}

aclScalar* aclCreateScalar(void* value, aclDataType dataType) {
  return guard_pointer(__func__, [&] {
    const auto* bytes = static_cast<const std::byte*>(not_null("value", value));
    const int64_t size = ops::size_of(to_dtype(dataType));
    if (size == 0) fail(ErrorCode::kType, "unsupported aclDataType ", static_cast<int>(dataType));
    return static_cast<aclScalar*>(
        create<ScalarObject>(ScalarObject{dataType, {bytes, bytes + size}}));
  });
}

aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size) {
  return create_array<aclIntArray, IntArrayObject>(__func__, value, size);
}

aclFloatArray* aclCreateFloatArray(const float* value, uint64_t size) {
  return create_array<aclFloatArray, FloatArrayObject>(__func__, value, size);
}

aclBoolArray* aclCreateBoolArray(const bool* value, uint64_t size) {
  return create_array<aclBoolArray, BoolArrayObject>(__func__, value, size);
}

aclTensorList* aclCreateTensorList(const aclTensor* const* value, uint64_t size) {
  return create_array<aclTensorList, TensorListObject>(__func__, value, size);
}

aclScalarList* aclCreateScalarList(const aclScalar* const* value, uint64_t size) {
  return create_array<aclScalarList, ScalarListObject>(__func__, value, size);
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) {
  return destroy<TensorObject>(__func__, tensor);
}

aclnnStatus aclDestroyScalar(const aclScalar* scalar) {
  return destroy<ScalarObject>(__func__, scalar);
}

aclnnStatus aclDestroyIntArray(const aclIntArray* array) {
  return destroy<IntArrayObject>(__func__, array);
}

aclnnStatus aclDestroyFloatArray(const aclFloatArray* array) {
  return destroy<FloatArrayObject>(__func__, array);
}

aclnnStatus aclDestroyBoolArray(const aclBoolArray* array) {
  return destroy<BoolArrayObject>(__func__, array);
}

aclnnStatus aclDestroyTensorList(const aclTensorList* array) {
  return destroy<TensorListObject>(__func__, array);
}

aclnnStatus aclDestroyScalarList(const aclScalarList* array) {
  return destroy<ScalarListObject>(__func__, array);
}

aclnnStatus aclGetViewShape(const aclTensor* tensor, int64_t** viewDims, uint64_t* viewDimsNum) {
  return guard(__func__, kParamInvalid, [&] {
    const ops::Shape shape = find<TensorObject>("tensor", tensor)->view.shape;
    *not_null("viewDimsNum", viewDimsNum) = shape.rank();
    store("viewDims", viewDims, [&] { return new int64_t[shape.rank()]; });
    std::ranges::copy(shape.sizes(), *viewDims);
  });
}

aclnnStatus aclGetDataType(const aclTensor* tensor, aclDataType* dataType) {
  return guard(__func__, kParamInvalid, [&] {
    *not_null("dataType", dataType) = find<TensorObject>("tensor", tensor)->view.type;
  });
}
