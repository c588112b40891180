#pragma once

#include <memory>

#include "runtime/engine.h"

namespace anynpu {

std::unique_ptr<Engine> make_host_engine();

}  // namespace anynpu
