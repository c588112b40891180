#include "torch/trace/pinned_memory.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "runtime/devices.h"
#include "runtime/sanitizer/sanitizer.h"
#include "torch/device/engine_scope.h"
#include "torch/device/pinned_allocator.h"
#include "torch/trace/accesses.h"
#include "torch/trace/exposed_memory.h"
#include "torch/trace/schemas.h"

namespace anynpu::backend {
namespace {

using sanitizer::Sanitizer;

std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& call);
void on_fault(const void* address, bool writes);

// CUDA's pinned allocator tells nobody of a free, so weak references do.
class PinnedBlocks final : public trace::Observer {
 public:
  static PinnedBlocks& get() {
    static auto* const blocks = new PinnedBlocks;
    return *blocks;
  }

  bool is_on() const { return on_ && !is_forked_child(); }

  void turn(bool on) {
    exposed_.clear();
    const std::scoped_lock lock(mutex_);
    blocks_.clear();
    if (callback_ != 0) at::removeCallback(std::exchange(callback_, 0));
    on_ = on;
  }

  trace::Block follow(const c10::Storage& storage) {
    const std::scoped_lock lock(mutex_);
    return find_or_add(storage).block;
  }

  void watch(const c10::Storage& storage, bool exposes) {
    std::unique_lock lock(mutex_);
    Followed& known = find_or_add(storage);
    known.is_exposed |= exposes;
    if (!known.is_exposed) return;
    const trace::Block block = known.block;
    const auto whole = known.storage;
    lock.unlock();
    if (auto alive = whole.lock()) exposed_.watch(block, c10::Storage(std::move(alive)));
  }

  std::optional<trace::Block> block_around(const void* address) {
    const std::scoped_lock lock(mutex_);
    const Followed* known = find(static_cast<const char*>(address));
    return known != nullptr ? std::optional(known->block) : std::nullopt;
  }

  void launched(const trace::Launch& launch) override {
    for (const trace::Access& access : launch.accesses) {
      if (access.writes && access.block.device == trace::Block::kPinned && is_on()) {
        exposed_.expect_write(access.block.address);
      }
    }
  }

  void graph_replayed(const void* /*graph*/, Stream& /*stream*/) override {
    if (is_on()) exposed_.expect_write(nullptr);
  }

  void stream_synchronized(Stream& /*stream*/) override { after_synchronization(); }
  void device_synchronized(int /*device*/) override { after_synchronization(); }
  void event_synchronized(const void* /*event*/) override { after_synchronization(); }

 private:
  struct Followed {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    trace::Block block;
    bool is_exposed = false;
  };
  using Blocks = std::map<const char*, Followed>;

  void after_synchronization() {
    if (is_on()) exposed_.review();
  }

  Blocks::iterator forget(Blocks::iterator entry) {
    Sanitizer::get().freed(entry->second.block, nullptr);
    return blocks_.erase(entry);
  }

  Followed* find(const char* address) {
    const auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return nullptr;
    const auto entry = std::prev(after);
    if (!std::less<>()(address, entry->first + entry->second.block.bytes)) return nullptr;
    // A storage that has died has no address, and one that was resized or shared has another.
    c10::StorageImpl* storage = entry->second.storage._unsafe_get_target();
    if (storage->_mutable_data_ptr_no_checks().get() == entry->first) return &entry->second;
    forget(entry);
    return nullptr;
  }

  Followed& find_or_add(const c10::Storage& storage) {
    const auto* begin = static_cast<const char*>(storage.data());
    if (Followed* known = find(begin)) return *known;
    auto inside = blocks_.lower_bound(begin);
    while (inside != blocks_.end() && std::less<>()(inside->first, begin + storage.nbytes())) {
      inside = forget(inside);
    }
    if (blocks_.size() >= sweep_at_) {
      for (auto entry = blocks_.begin(); entry != blocks_.end();) {
        entry = entry->second.storage.expired() ? forget(entry) : std::next(entry);
      }
      sweep_at_ = (2 * blocks_.size()) + 16;
    }
    // Only now, as it slows every operator of the process.
    if (callback_ == 0) {
      callback_ = at::addGlobalCallback(at::RecordFunctionCallback(&on_operator)
                                            .needsInputs(true)
                                            .scopes({at::RecordScope::FUNCTION}));
    }
    const trace::Block block{.owner = storage.unsafeGetStorageImpl(),
                             .address = begin,
                             .bytes = storage.nbytes(),
                             .device = trace::Block::kPinned};
    return blocks_.emplace(begin, Followed{storage.getWeakStorageImpl(), block}).first->second;
  }

  std::atomic<bool> on_{false};
  std::mutex mutex_;
  Blocks blocks_;
  ExposedMemory exposed_{&on_fault};
  size_t sweep_at_ = 0;
  at::CallbackHandle callback_ = 0;
};

std::optional<trace::Block> followed_block_of(const at::Tensor& tensor) {
  if (!is_plain_memory(tensor) || !tensor.is_cpu()) return std::nullopt;
  return PinnedBlocks::get().block_around(
      tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
}

void launch_on_host(std::string_view name, const trace::Access& access) {
  trace::notify_even_if_unseen(&trace::Observer::launched,
                               trace::Launch{name, nullptr, current_site(), {&access, 1}});
}

std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& call) {
  if (!PinnedBlocks::get().is_on() || !trace::active() || StreamScope::active() != nullptr) {
    return nullptr;
  }
  c10::SmallVector<std::pair<size_t, at::Tensor>, 2> followed;
  const c10::ArrayRef<const c10::IValue> values = call.inputs();
  for (size_t position = 0; position < values.size(); ++position) {
    const c10::IValue& value = values[position];
    for (const c10::IValue& one : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (!one.isTensor() || !one.toTensor().defined()) continue;
      if (one.toTensor().is_privateuseone()) return nullptr;  // Its npu kernel tells of it.
      if (followed_block_of(one.toTensor())) followed.emplace_back(position, one.toTensor());
    }
  }
  if (followed.empty() || !call.operator_name()) return nullptr;

  const auto op = c10::Dispatcher::singleton().findSchema(*call.operator_name());
  if (!op || op->schema().arguments().size() != values.size() ||
      !touches_bytes(*op, c10::DispatchKey::CPU)) {
    return nullptr;
  }
  const c10::FunctionSchema& schema = op->schema();
  for (const auto& [position, tensor] : followed) {
    if (const std::optional<trace::Block> block = followed_block_of(tensor)) {
      launch_on_host(schema.name(), {*block, bytes_of(tensor), writes_argument(schema, position),
                                     indexes_argument(schema, position)});
    }
  }
  // What it calls in turn is the same use.
  struct Inside final : at::ObserverContext {
    trace::Unseen unseen;
  };
  return std::make_unique<Inside>();
}

// A thread with no site is a kernel's helper, whose caller may hold locks that a report needs.
void on_fault(const void* address, bool writes) {
  if (!PinnedBlocks::get().is_on() || !trace::active() || StreamScope::active() != nullptr ||
      current_site() == nullptr) {
    return;
  }
  if (const std::optional<trace::Block> block = PinnedBlocks::get().block_around(address)) {
    launch_on_host("an array or pointer", {*block, ByteRanges(address, 1), writes});
  }
}

}  // namespace

void set_sanitizer_enabled(bool enabled) {
  if (is_forked_child()) return;
  trace::set_observer(trace::Slot::kSanitizer, enabled ? &Sanitizer::get() : nullptr);
  trace::set_observer(trace::Slot::kPinnedMemory, enabled ? &PinnedBlocks::get() : nullptr);
  PinnedBlocks::get().turn(enabled);
  Sanitizer::get().reset();
}

trace::Block follow_pinned(const c10::Storage& storage) {
  if (PinnedBlocks::get().is_on()) return PinnedBlocks::get().follow(storage);
  return {.address = storage.data(), .bytes = storage.nbytes(), .device = trace::Block::kPinned};
}

void trace_host_use(std::string_view name, const at::Tensor& tensor, bool writes, bool partial) {
  if (!PinnedBlocks::get().is_on()) return;
  if (const std::optional<trace::Block> block = followed_block_of(tensor)) {
    launch_on_host(name, {*block, bytes_of(tensor), writes, partial});
  }
}

// Only the pinned allocator's pages are sure to hold nothing but data.
void note_exposed(const at::Tensor& tensor) {
  if (PinnedBlocks::get().is_on() && is_initialized() && is_plain_memory(tensor) &&
      tensor.is_cpu() && tensor.storage().allocator() == &pinned_allocator()) {
    PinnedBlocks::get().watch(tensor.storage(), /*exposes=*/true);
  }
}

void note_copied(const at::Tensor& tensor) {
  if (PinnedBlocks::get().is_on()) PinnedBlocks::get().watch(tensor.storage(), /*exposes=*/false);
}

}  // namespace anynpu::backend
