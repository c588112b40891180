// The inner loops of host.cpp, each for the rows from `begin` up to `end`.

template <class T, class W>
void normalize_rows(const RmsNorm& norm, int64_t begin, int64_t end) {
  const int64_t width = norm.width;
  const float offset = norm.gamma_offset;
  const auto* gamma = static_cast<const W*>(norm.gamma.data);
  for (int64_t row = begin; row < end; ++row) {
    const T* x = static_cast<const T*>(norm.x) + norm.start_in_x(row);
    T* y = static_cast<T*>(norm.y) + row * width;
    if (norm.residual != nullptr) {
      const T* residual = static_cast<const T*>(norm.residual) + row * width;
      T* sum = static_cast<T*>(norm.sum) + row * width;
      for_each_vector(width, [=](int64_t i, int64_t count) {
        store(sum + i, load(x + i, count) + load(residual + i, count), count);
      });
      x = sum;
    }

    const float squares = sum_vectors(width, [=](int64_t i, int64_t count) {
      const Floats values = load(x + i, count);
      return values * values;
    });
    const double mean = squares / static_cast<float>(width) + norm.epsilon;
    const auto rstd = static_cast<float>(1 / std::sqrt(mean));  // Rounded once, as Ascend's is.
    norm.rstd[row] = rstd;
    for_each_vector(width, [=](int64_t i, int64_t count) {
      store(y + i, load(x + i, count) * rstd * (load(gamma + i, count) + offset), count);
    });
  }
}

// Writes dx, and sets `sums` to these rows' share of dgamma.
template <class T, class W>
void normalize_rows_grad(const RmsNormGrad& grad, int64_t begin, int64_t end, float* sums) {
  const int64_t width = grad.width;
  const auto* gamma = static_cast<const W*>(grad.gamma.data);
  std::fill_n(sums, width, 0.F);
  for (int64_t row = begin; row < end; ++row) {
    const T* x = static_cast<const T*>(grad.x) + row * width;
    const T* dy = static_cast<const T*>(grad.dy) + row * width;
    T* dx = static_cast<T*>(grad.dx) + row * width;
    const float rstd = grad.rstd[row];

    const float dot = sum_vectors(width, [=](int64_t i, int64_t count) {
      const Floats product = load(dy + i, count) * (load(x + i, count) * rstd);
      store(sums + i, load(sums + i, count) + product, count);
      return product * load(gamma + i, count);
    });
    const float mean = dot / static_cast<float>(width);
    for_each_vector(width, [=](int64_t i, int64_t count) {
      const Floats scaled = load(dy + i, count) * load(gamma + i, count);
      store(dx + i, rstd * (scaled - load(x + i, count) * rstd * mean), count);
    });
  }
}
