// Vectors widen the values and make the keys. Gathers would be no faster than these plain look-ups.

template <class T>
void encode(const T* values, uint8_t* codes, int64_t size) {
  constexpr int64_t kBlock = 256;
  uint32_t keys[kBlock];
  for (int64_t done = 0; done < size; done += kBlock) {
    const int64_t block = std::min(kBlock, size - done);
    for_each_vector(block, [&](int64_t first, int64_t count) {
      const Words found = Words(load(values + done + first, count) + 0.F) >> hifloat8::kKeyShift;
      std::memcpy(keys + first, &found, sizeof(found));
    });
#pragma GCC unroll 8
    for (int64_t i = 0; i < block; ++i) codes[done + i] = hifloat8::kOnHost.codes[keys[i]];
  }
}

template <class T>
void decode(const uint8_t* codes, T* values, int64_t size) {
  T table[256];
  for (int64_t code = 0; code < 256; code += kLanes) {
    store(table + code, Floats(load_words(hifloat8::kOnHost.bits + code)));
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < size; ++i) values[i] = table[codes[i]];
}
