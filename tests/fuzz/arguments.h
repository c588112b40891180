#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "aclnn/acl_meta.h"

namespace anynpu::fuzz {

using Dims = std::vector<int64_t>;

// Memory of exactly this size, so that AddressSanitizer sees any access outside it.
std::shared_ptr<void> exact_block(size_t bytes);

// Makes the arguments of one call from the fuzzer's bytes, and owns them.
//
// A case asks for valid arguments. Any of them may get strides and stray index values, which must
// be accepted; in some calls one or two are spoiled as well.
class Arguments {
 public:
  Arguments(const uint8_t* data, size_t size);

  // Takes as many bytes as the range needs. Gives `low` once they are used up.
  int64_t between(int64_t low, int64_t high);
  bool flip() { return between(0, 1) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  // Mostly 1 to `usual`, and now and then 0, or near or far past a limit.
  int64_t size(int64_t usual);

  int64_t attribute(int64_t value);
  bool flag(bool value) { return spoil() ? !value : value; }
  aclIntArray* array(Dims values);

  aclTensor* input(aclDataType type, Dims shape);
  // Integers in [0, bound), and strays.
  aclTensor* indices(Dims shape, int64_t bound, aclDataType type = ACL_INT32);
  aclTensor* output(aclDataType type, Dims shape);
  aclTensor* maybe(aclTensor* tensor) { return flip() ? nullptr : tensor; }

  // False if a tensor was too large to get memory.
  bool complete() const { return complete_; }

 private:
  struct Storage {
    aclTensor* tensor = nullptr;
    aclDataType type = ACL_DT_UNDEFINED;
    std::byte* data = nullptr;
    int64_t elements = 0;
  };

  bool spoil();
  int64_t extreme();
  Storage make(aclDataType type, Dims shape, bool is_input);
  Dims strides_for(const Dims& shape, bool is_input);

  std::span<const uint8_t> data_;
  std::minstd_rand random_;
  int64_t count_ = 0;
  int64_t first_spoiled_;
  int64_t second_spoiled_;
  bool complete_ = true;
  std::vector<std::shared_ptr<void>> owned_;
  Storage previous_;
};

}  // namespace anynpu::fuzz
