#pragma once

// One function for each of PyTorch's extension points, defined beside what it registers.
namespace anynpu::backend {

void register_allocator();
void register_accelerator_hooks();
void register_thread_pool();
void register_format_metadata();

// The host engine's. On the cuda engine, PyTorch's CUDA allocators do these jobs.
void register_cpu_allocator();
void register_pinned_allocator();

}  // namespace anynpu::backend
