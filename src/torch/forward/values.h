#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <utility>

#include "runtime/host/pause.h"

// The tensors in an operator's boxed arguments and results.
namespace anynpu::backend {

template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) for_each_tensor(element, visit);
  }
}

// A list that is shared with the caller is replaced, not changed.
template <class Map>
void map_tensors(c10::IValue& value, const Map& map) {
  if (value.isTensor()) {
    value = map(std::move(value).toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    const c10::impl::GenericList list =
        value.use_count() == 1 ? value.toList() : value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue element = list.extract(i);
      map_tensors(element, map);
      list.set(i, std::move(element));
    }
    value = list;
  }
}

// A CPU argument of work that runs later, by when the caller may have changed it.
inline at::Tensor snapshot(const at::Tensor& on_cpu) {
  const OutOfTurn writing;
  at::Tensor copy = on_cpu.clone();
  if (on_cpu.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return copy;
}

}  // namespace anynpu::backend
