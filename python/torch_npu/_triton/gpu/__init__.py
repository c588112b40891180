"""From a `Program` to a CUDA kernel."""
