"""What kernels know as `triton.language.extra.cann`."""
