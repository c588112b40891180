// Operators' arguments and executors, in libnnopbase.
#pragma once

#include "../acl/acl_base.h"

typedef int32_t aclnnStatus;

#define ACLNN_SUCCESS 0
#define ACLNN_ERR_PARAM_NULLPTR 161001
#define ACLNN_ERR_PARAM_INVALID 161002
#define ACLNN_ERR_RUNTIME_ERROR 361001
#define ACLNN_ERR_INNER 561000
#define ACLNN_ERR_INNER_INFERSHAPE_ERROR 561001
#define ACLNN_ERR_INNER_TILING_ERROR 561002
#define ACLNN_ERR_INNER_FIND_KERNEL_ERROR 561003
#define ACLNN_ERR_INNER_CREATE_EXECUTOR 561101
#define ACLNN_ERR_INNER_NULLPTR 561103

typedef struct aclTensor aclTensor;
typedef struct aclScalar aclScalar;
typedef struct aclIntArray aclIntArray;
typedef struct aclFloatArray aclFloatArray;
typedef struct aclBoolArray aclBoolArray;
typedef struct aclTensorList aclTensorList;
typedef struct aclScalarList aclScalarList;
typedef struct aclOpExecutor aclOpExecutor;

// Each of these copies what it is given, and returns null on failure.
//
// A tensor describes device memory and does not own it. Strides and the offset count elements, and
// null strides mean a contiguous tensor. The view must lie inside storageDims, if there are any.
ACL_API aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum,
                                   aclDataType dataType, const int64_t* stride, int64_t offset,
                                   aclFormat format, const int64_t* storageDims,
                                   uint64_t storageDimsNum, void* tensorData);
ACL_API aclScalar* aclCreateScalar(void* value, aclDataType dataType);
ACL_API aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size);
ACL_API aclFloatArray* aclCreateFloatArray(const float* value, uint64_t size);
ACL_API aclBoolArray* aclCreateBoolArray(const bool* value, uint64_t size);
ACL_API aclTensorList* aclCreateTensorList(const aclTensor* const* value, uint64_t size);
ACL_API aclScalarList* aclCreateScalarList(const aclScalar* const* value, uint64_t size);

// Destroying null succeeds. Destroying a list destroys its members.
ACL_API aclnnStatus aclDestroyTensor(const aclTensor* tensor);
ACL_API aclnnStatus aclDestroyScalar(const aclScalar* scalar);
ACL_API aclnnStatus aclDestroyIntArray(const aclIntArray* array);
ACL_API aclnnStatus aclDestroyFloatArray(const aclFloatArray* array);
ACL_API aclnnStatus aclDestroyBoolArray(const aclBoolArray* array);
ACL_API aclnnStatus aclDestroyTensorList(const aclTensorList* array);
ACL_API aclnnStatus aclDestroyScalarList(const aclScalarList* array);

// The caller releases *viewDims with delete[].
ACL_API aclnnStatus aclGetViewShape(const aclTensor* tensor, int64_t** viewDims,
                                    uint64_t* viewDimsNum);
ACL_API aclnnStatus aclGetDataType(const aclTensor* tensor, aclDataType* dataType);

// Running an executor destroys it, unless it was made repeatable.
ACL_API aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor);
ACL_API aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor);

// Moves a repeatable executor's input or output number `index`, which is `tensor`, to `addr`.
ACL_API aclnnStatus aclSetInputTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor,
                                          void* addr);
ACL_API aclnnStatus aclSetOutputTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor,
                                           void* addr);
