#pragma once

// Precompiled: what nearly every file of the backend includes anyway.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
