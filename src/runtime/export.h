#pragma once

// Symbols are hidden by default. This marks the ones that our other libraries use; they are not a
// public interface.
#define ANYNPU_API __attribute__((visibility("default")))

// Marks a function that CUDA kernels call too.
#ifdef __CUDACC__
#define ANYNPU_HOST_DEVICE __host__ __device__
#else
#define ANYNPU_HOST_DEVICE
#endif
