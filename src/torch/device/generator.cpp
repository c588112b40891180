#include "torch/device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <array>
#include <cstring>
#include <vector>

#include "runtime/devices.h"
#include "runtime/error.h"
#include "torch/device/engine_scope.h"
#include "torch/device/graph_capture.h"
#include "torch/device/streams.h"

namespace anynpu::backend {
namespace {

// The graph that is capturing the device's current stream.
GraphCapture* graph_on(int device) {
  return any_stream_captures() ? graph_capture_of(peek_current_stream(device)) : nullptr;
}

uint64_t splitmix(uint64_t& state) {
  uint64_t z = state += 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

// On the host, each call gets a generator made from the seed and the offset. On the cuda engine a
// CUDA generator takes the state over at first use, so seeding does not initialise CUDA.
class NpuGenerator final : public c10::GeneratorImpl {
 public:
  explicit NpuGenerator(c10::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return c10::kPrivateUse1; }

  uint64_t current_seed() const override { return seed_; }
  uint64_t get_offset() const override {
    if (GraphCapture* graph = graph_on(device_.index())) return graph->random_offset(handle());
    return cuda_.defined() ? cuda_.get_offset() : offset_;
  }

  void set_current_seed(uint64_t seed) override {
    if (graph_on(device_.index()) != nullptr) {
      if (seed == seed_) return;
      fail(ErrorCode::kNotSupported,
           "NPUGeneratorImpl::set_current_seed can be called during stream capture only if new "
           "seed is the same as the original seed.");
    }
    if (cuda_.defined()) cuda_.set_current_seed(seed);
    seed_ = seed;
    offset_ = 0;
  }

  void set_offset(uint64_t offset) override {
    check_offset(offset);
    if (GraphCapture* graph = graph_on(device_.index()))
      return graph->set_random_offset(handle(), offset);
    if (cuda_.defined()) cuda_.set_offset(offset);
    offset_ = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return seed_;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const std::array words{seed_, get_offset()};
    const at::TensorBase state = at::detail::empty_cpu({sizeof(words)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), words.data(), sizeof(words));
    return state.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    std::array<uint64_t, 2> words{};
    if (state.numel() != sizeof(words) && state.numel() != sizeof(words[0])) {
      fail(ErrorCode::kValue, "RNG state is wrong size: expected 16 bytes, got ", state.numel());
    }
    std::memcpy(words.data(), state.data(), state.numel());
    check_offset(words[1]);
    set_current_seed(words[0]);
    set_offset(words[1]);
  }

  at::Generator for_engine() {
    const std::scoped_lock lock(mutex_);
    if (engine_kind() == EngineKind::kHost) return cpu_generator_at(seed_, offset_ += kOffsetStep);
    return on_cuda();
  }

  at::Generator on_cuda() {
    if (!cuda_.defined()) {
      cuda_ = at::detail::getCUDAHooks().getNewGenerator(engine_device(device_.index()).index());
      cuda_.set_current_seed(seed_);
      cuda_.set_offset(offset_);
    }
    return cuda_;
  }

 private:
  at::Generator handle() const {
    return at::Generator(
        c10::intrusive_ptr<GeneratorImpl>::reclaim_copy(const_cast<NpuGenerator*>(this)));
  }

  static void check_offset(uint64_t offset) {
    if (offset % kOffsetStep != 0) {
      fail(ErrorCode::kValue, "offset must be a multiple of ", kOffsetStep, ", got ", offset);
    }
  }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new NpuGenerator(device_);
    copy->seed_ = seed_;
    copy->offset_ = get_offset();
    return copy;
  }

  uint64_t seed_ = c10::default_rng_seed_val;
  uint64_t offset_ = 0;
  at::Generator cuda_;
};

std::mutex g_loan_mutex;

}  // namespace

at::Generator new_generator(int device) { return at::make_generator<NpuGenerator>(npu(device)); }

const at::Generator& default_generator(int device) {
  static const auto* const generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (int i = 0; i < kMaxDevices; ++i) all->emplace_back(new_generator(i)).seed();
    return all;
  }();
  return generators->at(device);
}

// Fills the whole state. The generator's own seeding keeps 32 bits, so a long run would meet the
// same stream twice.
at::Generator cpu_generator_at(uint64_t seed, uint64_t offset) {
  at::Generator generator = at::detail::createCPUGenerator(seed);
  auto* impl = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 twister = impl->engine();
  at::mt19937_data_pod data = twister.data();
  uint64_t state = splitmix(seed) + offset;
  state = splitmix(state);
  for (uint32_t& word : data.state_) word = static_cast<uint32_t>(splitmix(state));
  twister.set_data(data);
  impl->set_engine(twister);
  return generator;
}

at::Generator npu_generator(const std::optional<at::Generator>& generator, int device) {
  if (!generator.has_value() || !generator->defined()) return default_generator(device);
  if (!generator->device().is_privateuseone()) {
    fail(ErrorCode::kType, "Expected a 'npu' device type for generator but found '",
         generator->device().type(), "'");
  }
  return *generator;
}

at::Generator engine_generator(const std::optional<at::Generator>& generator, int device) {
  const at::Generator chosen = npu_generator(generator, device);
  if (GraphCapture* graph = graph_on(device)) {
    if (engine_kind() == EngineKind::kHost) {
      fail(ErrorCode::kNotSupported, "this random operator cannot be captured in a graph");
    }
    graph->use_generator(chosen);
  }
  return chosen.get<NpuGenerator>()->for_engine();
}

at::Generator cuda_generator(const at::Generator& generator) {
  return generator.get<NpuGenerator>()->on_cuda();
}

// During capture, CUDA's generators give their offset only as a part of their state.
uint64_t captured_cuda_offset(const at::Generator& generator) {
  const at::Tensor state = cuda_generator(generator).get_state();
  return static_cast<const uint64_t*>(state.const_data_ptr())[1];
}

void set_captured_cuda_offset(const at::Generator& generator, uint64_t offset) {
  const at::Tensor state = cuda_generator(generator).get_state();
  static_cast<uint64_t*>(state.mutable_data_ptr())[1] = offset;
  cuda_generator(generator).set_state(state);
}

CudaGeneratorLoan::CudaGeneratorLoan(int device)
    : lock_(g_loan_mutex),
      borrower_(at::detail::getCUDAHooks().getDefaultGenerator(engine_device(device).index())),
      own_state_(borrower_.graphsafe_get_state()) {
  borrower_.graphsafe_set_state(engine_generator(std::nullopt, device));
}

CudaGeneratorLoan::~CudaGeneratorLoan() { borrower_.graphsafe_set_state(own_state_); }

}  // namespace anynpu::backend
