#include "ops/core/tma.cuh"

namespace anynpu::ops::hopper {
namespace {

// Through the runtime, so that the library loads where there is no driver to link with.
auto find_encoder() {
  constexpr const char* kFunction = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cuda::check(cudaGetDriverEntryPointByVersion(kFunction, &function, 12000, cudaEnableDefault),
              kFunction);
#else
  cuda::check(cudaGetDriverEntryPoint(kFunction, &function, cudaEnableDefault), kFunction);
#endif
  if (function == nullptr) fail(ErrorCode::kAcl, "the GPU's driver has no ", kFunction);
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap panel_map(const void* data, const std::array<int64_t, 4>& sizes,
                      const std::array<int64_t, 3>& strides, int rows, int row_bytes) {
  static const auto encode = find_encoder();
  cuuint64_t extents[4], byte_strides[3];
  for (int axis = 0; axis < 4; ++axis) extents[axis] = sizes[axis];
  for (int axis = 0; axis < 3; ++axis) byte_strides[axis] = strides[axis] * sizeof(uint16_t);
  const cuuint32_t box[] = {static_cast<cuuint32_t>(row_bytes / 2), static_cast<cuuint32_t>(rows),
                            1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};

  const CUtensorMapSwizzle swizzle = row_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                                     : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_128B;

  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), extents,
             byte_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorCode::kInternal, "cuTensorMapEncodeTiled failed with ", static_cast<int>(status));
  }
  return map;
}

}  // namespace anynpu::ops::hopper
