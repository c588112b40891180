// The inner loops of host.cpp.

template <size_t... kLane>
inline Floats swap_neighbours(Floats values, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(values, values, (kLane ^ 1U)...);
}
inline Floats swap_neighbours(Floats values) {
  return swap_neighbours(values, std::make_index_sequence<kLanes>());
}

// A pair lies within one vector.
template <class T>
void rotate_neighbours(const T* x, const T* cos, const T* sin, T* out, int64_t width,
                       bool backward) {
  Floats signs = {};
  for (int lane = 0; lane < kLanes; ++lane) signs[lane] = (lane % 2 == 0) == backward ? 1 : -1;
  for_each_vector(width, [=](int64_t i, int64_t count) {
    const Floats values = load(x + i, count);
    const Floats sines = load(sin + i, count);
    const Floats turned =
        backward ? swap_neighbours(values * sines) : swap_neighbours(values) * sines;
    store(out + i, values * load(cos + i, count) + turned * signs, count);
  });
}

// One group of 2 * distance values.
template <class T>
void rotate_group(const T* x, const T* cos, const T* sin, T* out, int64_t distance, bool backward) {
  const T* first_sin = backward ? sin + distance : sin;
  const T* second_sin = backward ? sin : sin + distance;
  const float sign = backward ? -1 : 1;
  for_each_vector(distance, [=](int64_t i, int64_t count) {
    const int64_t j = i + distance;
    const Floats a = load(x + i, count);
    const Floats b = load(x + j, count);
    store(out + i, a * load(cos + i, count) - sign * b * load(first_sin + i, count), count);
    store(out + j, b * load(cos + j, count) + sign * a * load(second_sin + i, count), count);
  });
}

template <class T>
[[gnu::flatten]] void rotate_rows(const Rotate& rotate, int64_t begin, int64_t end) {
  Outer at = unravel(begin, rotate.sizes);
  for (int64_t row = begin; row < end; ++row) {
    const T* x = rotate.x.row<T>(at);
    const T* cos = rotate.cos.row<T>(at);
    const T* sin = rotate.sin.row<T>(at);
    T* out = rotate.out.row<T>(at);
    if (rotate.distance == 1) {
      rotate_neighbours(x, cos, sin, out, rotate.width, rotate.backward);
    } else {
      for (int64_t i = 0; i < rotate.width; i += 2 * rotate.distance) {
        rotate_group(x + i, cos + i, sin + i, out + i, rotate.distance, rotate.backward);
      }
    }
    if (++at[2] == rotate.sizes[2]) at = unravel(row + 1, rotate.sizes);
  }
}

// `cos` has room for a row of cosines and one of sines.
template <class T>
void rotate_tokens(const RotateByPosition& rotate, int64_t begin, int64_t end, T* cos) {
  const int64_t frequencies = rotate.frequencies, width = 2 * frequencies;
  T* sin = cos + width;
  for (int64_t token = begin; token < end; ++token) {
    for (int64_t i = 0; i < frequencies; ++i) {
      const RotateByPosition::Angle angle = rotate.angle(token, i);
      const int64_t first = rotate.neighbours ? 2 * i : i;
      const int64_t second = first + (rotate.neighbours ? 1 : frequencies);
      cos[first] = cos[second] = T(angle.cos);
      sin[first] = sin[second] = T(angle.sin);
    }
    for (const RotateByPosition::Heads& heads : rotate.parts) {
      const T* x = static_cast<const T*>(heads.x) + token * heads.x_stride;
      T* out = static_cast<T*>(heads.out) + token * heads.out_stride;
      for (int64_t i = 0; i < heads.count * rotate.head_size; i += rotate.head_size) {
        if (rotate.neighbours) {
          rotate_neighbours(x + i, cos, sin, out + i, width, /*backward=*/false);
        } else {
          rotate_group(x + i, cos, sin, out + i, frequencies, /*backward=*/false);
        }
      }
    }
  }
}
