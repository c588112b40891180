#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <functional>
#include <memory>

#include "runtime/capture.h"
#include "runtime/export.h"

namespace anynpu::backend {

class HostPool;

// What streams, memory and generators need of the graph that is being captured.
class ANYNPU_API GraphCapture : public Capture {
 public:
  virtual void note_launch(const Stream& stream) = 0;
  virtual bool forbids_waits_on_this_thread() const = 0;
  // Null on the cuda engine.
  virtual const std::shared_ptr<HostPool>& host_pool() const = 0;

  // Random numbers. While capturing, an offset counts from wherever the generator is at replay.
  virtual void use_generator(const at::Generator& generator) = 0;
  virtual uint64_t random_offset(const at::Generator& generator) = 0;
  virtual void set_random_offset(const at::Generator& generator, uint64_t offset) = 0;
  // On the host: what gives one kernel its CPU generator at each replay.
  virtual std::function<at::Generator()> draw(const at::Generator& generator) = 0;
};

// Null unless the stream is capturing.
inline GraphCapture* graph_capture_of(const Stream& stream) {
  // NOLINTNEXTLINE(*-static-cast-downcast): the only kind.
  return static_cast<GraphCapture*>(capture_of(stream));
}

// Streams point to a capture, so it is kept alive from its beginning to its end.
void note_capture_began(std::shared_ptr<GraphCapture> capture);
void note_capture_ended(const std::shared_ptr<GraphCapture>& capture);

// Throws if a capture's mode forbids the calling thread to wait for the device.
void refuse_wait_during_captures();

}  // namespace anynpu::backend
