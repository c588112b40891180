#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace anynpu::backend {

// What a graph takes for granted: the addresses of its npu tensors, and the values of the CPU
// tensors that its work was computed from. It learns them from the operators that are called while
// the current stream is capturing, and keeps the memory from before the capture alive, which Ascend
// does not.
class GraphInputs {
 public:
  using Origins = std::set<size_t>;  // Of values on the CPU: positions in sources_.

  // Operators are watched between the first call with true and the matching one with false.
  static void watch_operators(bool on);

  // Returns the origins of the call's CPU results. Work in a task group is launched afresh.
  Origins note_call(const c10::OperatorHandle& op, c10::ArrayRef<const c10::IValue> arguments,
                    bool in_task_group);
  void note_result(const at::Tensor& tensor, const Origins& origins);

  // At the capture's end. Refuses it if a second eager run would have given its work other values.
  void finish();
  // Before a replay. Refuses it if an input has changed since then.
  void check() const;

 private:
  // A CPU tensor from before the capture, or random numbers if `tensor` is undefined.
  struct Source {
    at::Tensor tensor;
    std::string bytes;   // At its first use.
    std::string reader;  // The operator that took it to the device, if one did.
    bool read_as_number = false;

    bool has_changed() const;
    std::string describe() const;
  };

  struct Memory {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    bool is_older;  // Not made by a capture; on the CPU, nor written by this one.
    Origins origins = {};
    const void* address = nullptr;
    bool is_written = false;
    std::string use = {};  // Of older npu memory that the storage owns: by which operator, and how.
  };

  struct Holder {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    const c10::StorageImpl* storage = nullptr;
  };

  Memory& memory_of(const at::Tensor& tensor, bool is_older);
  void note_on_device(const at::Tensor& tensor);
  void note_use(const at::Tensor& on_device, const std::string& op, bool writes);
  void add_origins(const at::Tensor& on_cpu, bool is_read_at_replay, Origins& origins);

  std::mutex mutex_;  // A backward pass runs on several threads.
  std::vector<Source> sources_;
  std::map<const c10::StorageImpl*, Memory> memories_;
  std::map<const c10::TensorImpl*, Holder> holders_;
  std::map<const c10::StorageImpl*, c10::Storage> kept_;
};

}  // namespace anynpu::backend
