#pragma once

#include <array>
#include <cmath>
#include <string_view>

#include "ops/core/for_each.h"
#include "runtime/status.h"

// Pooling over regions of interest. A step of a gradient owns the pixels that it adds to, so there
// are no atomics, and each run gives the same bits.
namespace anynpu::ops::detection {

using ops::run_on_host;

struct Regions {
  static constexpr double kFarthest = 1 << 30;

  int64_t count = 0;
  const float* rows = nullptr;  // [count, 5]: the image, and two corners.
  double scale = 1;
  int64_t images = 0;
  int64_t channels = 0;
  int64_t height = 0;
  int64_t width = 0;
  Reporter stray_image;
  Reporter stray_corner;

  // -1, and a report, if there is no such image.
  ANYNPU_HOST_DEVICE int64_t image_of(int64_t region) const {
    const double image = rows[region * 5];
    if (image >= 0 && image < static_cast<double>(images)) return static_cast<int64_t>(image);
    stray_image(static_cast<int64_t>(fmax(fmin(image, kFarthest), -kFarthest)), images);
    return -1;
  }

  // Whether the corners are small enough to count pixels by. Reports them otherwise.
  ANYNPU_HOST_DEVICE bool is_near(int64_t region) const {
    for (int k = 1; k < 5; ++k) {
      if ((fabsf(rows[region * 5 + k]) + 1) * scale < kFarthest) continue;
      stray_corner(region, static_cast<int64_t>(kFarthest));
      return false;
    }
    return true;
  }
};

// RoIAlign (He et al., arXiv 1703.06870): the mean of a grid of bilinear samples in each bin.
struct RoiAlign {
  static constexpr std::string_view kName = "detection::RoiAlign";

  // A sample lies between two pixels.
  struct Tap {
    std::array<int64_t, 2> pixels{};
    std::array<float, 2> weights{};
  };

  // The evenly spaced samples of a region along one axis.
  struct Axis {
    double start = 0;
    double step = 0;
    int64_t per_bin = 0;
    int64_t pixels = 0;

    // Those of a bin that are not far outside the image.
    ANYNPU_HOST_DEVICE std::array<int64_t, 2> samples(int64_t bin) const {
      const auto first = static_cast<double>(bin * per_bin);
      const double end = first + static_cast<double>(per_bin);
      const double low = step > 0 ? (-1 - start) / step - 1 : first;
      const double high = step > 0 ? (static_cast<double>(pixels) - start) / step + 2 : end;
      return {static_cast<int64_t>(fmin(fmax(low, first), end)),
              static_cast<int64_t>(fmin(fmax(high, first), end))};
    }

    ANYNPU_HOST_DEVICE double place(int64_t sample) const {
      return start + (static_cast<double>(sample) + 0.5) * step;
    }

    // One that is more than a pixel outside has no weight.
    ANYNPU_HOST_DEVICE Tap tap(int64_t sample) const {
      const double at = place(sample), last = static_cast<double>(pixels) - 1;
      if (at < -1 || at > last + 1) return {};
      const double within = fmin(fmax(at, 0.0), last), low = floor(within);
      const double share = 1 / static_cast<double>(per_bin);
      return {{static_cast<int64_t>(low), static_cast<int64_t>(ceil(within))},
              {static_cast<float>((1 - within + low) * share),
               static_cast<float>((within - low) * share)}};
    }
  };

  int64_t count = 0;  // The elements of y, or for the gradient its rows.
  bool backward = false;
  Regions regions;
  int64_t bin_rows = 0;
  int64_t bin_columns = 0;
  int64_t samples = 0;  // Along each axis of a bin; 0 for about one to a pixel.
  int64_t end_mode = 0;
  const float* x = nullptr;
  float* y = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    if (backward) {
      spread(i);
    } else {
      y[i] = pool(i);
    }
  }

  ANYNPU_HOST_DEVICE Axis axis(int64_t region, bool vertical) const {
    const float* corners = regions.rows + region * 5 + (vertical ? 2 : 1);
    const bool centred = end_mode == 3;
    const double length = (corners[2] + (end_mode == 1 ? 1.0 : 0.0) - corners[0]) * regions.scale;
    const double bin = (centred ? length : fmax(length, 1.0)) /
                       static_cast<double>(vertical ? bin_rows : bin_columns);
    const double per_bin = samples > 0 ? static_cast<double>(samples) : fmax(ceil(bin), 0.0);
    return {corners[0] * regions.scale - (centred ? 0.5 : 0), bin / fmax(per_bin, 1.0),
            static_cast<int64_t>(per_bin), vertical ? regions.height : regions.width};
  }

  ANYNPU_HOST_DEVICE float pool(int64_t i) const {
    const int64_t plane = i / (bin_rows * bin_columns), region = plane / regions.channels;
    const int64_t image = regions.image_of(region);
    if (image < 0 || !regions.is_near(region)) return 0;
    const float* pixels =
        x + (image * regions.channels + plane % regions.channels) * regions.height * regions.width;
    const Axis down = axis(region, true), across = axis(region, false);
    const auto rows = down.samples(i / bin_columns % bin_rows);
    const auto columns = across.samples(i % bin_columns);
    float sum = 0;
    for (int64_t row = rows[0]; row < rows[1]; ++row) {
      const Tap v = down.tap(row);
      for (int64_t column = columns[0]; column < columns[1]; ++column) {
        const Tap h = across.tap(column);
        for (int k = 0; k < 4; ++k) {
          const float weight = v.weights[k / 2] * h.weights[k % 2];
          if (weight != 0)
            sum += weight * pixels[v.pixels[k / 2] * regions.width + h.pixels[k % 2]];
        }
      }
    }
    return sum;
  }

  // Adds to one row of pixels, which starts as zeros.
  ANYNPU_HOST_DEVICE void spread(int64_t i) const {
    const int64_t row = i % regions.height, plane = i / regions.height;
    for (int64_t region = 0; region < regions.count; ++region) {
      if (regions.image_of(region) != plane / regions.channels || !regions.is_near(region))
        continue;
      const Axis down = axis(region, true);
      for (int64_t bin = 0; bin < bin_rows; ++bin) {
        const float weight = weight_of(down, bin, row);
        const int64_t bins =
            (region * regions.channels + plane % regions.channels) * bin_rows + bin;
        if (weight != 0) {
          add_bins(axis(region, false), x + bins * bin_columns, weight, y + i * regions.width);
        }
      }
    }
  }

  ANYNPU_HOST_DEVICE static float weight_of(const Axis& along, int64_t bin, int64_t pixel) {
    const double first = along.place(bin * along.per_bin);
    const double last = along.place((bin + 1) * along.per_bin - 1);
    const auto at = static_cast<double>(pixel);
    if (at < fmin(first, last) - 1 || at > fmax(first, last) + 1) return 0;
    const auto range = along.samples(bin);
    float weight = 0;
    for (int64_t sample = range[0]; sample < range[1]; ++sample) {
      const Tap tap = along.tap(sample);
      for (int k = 0; k < 2; ++k) weight += tap.pixels[k] == pixel ? tap.weights[k] : 0;
    }
    return weight;
  }

  ANYNPU_HOST_DEVICE void add_bins(const Axis& across, const float* bins, float weight,
                                   float* pixels) const {
    for (int64_t bin = 0; bin < bin_columns; ++bin) {
      const auto range = across.samples(bin);
      for (int64_t sample = range[0]; sample < range[1]; ++sample) {
        const Tap tap = across.tap(sample);
        for (int k = 0; k < 2; ++k) {
          if (tap.weights[k] != 0) pixels[tap.pixels[k]] += weight * tap.weights[k] * bins[bin];
        }
      }
    }
  }
};

// Position-sensitive pooling (Dai et al., arXiv 1605.06409): each bin is a mean over whole pixels
// of a channel of its own.
struct PsRoiPool {
  static constexpr std::string_view kName = "detection::PsRoiPool";

  struct Bin {
    std::array<int64_t, 2> begin{};  // x, then y.
    std::array<int64_t, 2> end{};
    int64_t area = 0;
  };

  int64_t count = 0;  // The elements of y, or for the gradient its planes.
  bool backward = false;
  Regions regions;
  int64_t group = 0;  // Bins along each axis.
  const float* x = nullptr;
  float* y = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    if (backward) {
      spread(i / regions.channels, i % regions.channels);
    } else {
      y[i] = pool(i / regions.channels, i % regions.channels);
    }
  }

  ANYNPU_HOST_DEVICE Bin bin_of(int64_t region, int64_t channel) const {
    Bin bin;
    if (!regions.is_near(region)) return bin;
    bin.area = 1;
    for (int axis = 0; axis < 2; ++axis) {
      const float* corners = regions.rows + region * 5 + 1 + axis;
      const double start = rintf(corners[0]) * regions.scale;
      const double length = fmax(rintf(corners[2] + 1) * regions.scale - start, 0.1);
      const auto index = static_cast<double>(axis == 0 ? channel % group : channel / group % group);
      const auto size = static_cast<double>(axis == 0 ? regions.width : regions.height);
      const double low = floor(start + index * length / static_cast<double>(group));
      const double high = ceil(start + (index + 1) * length / static_cast<double>(group));
      bin.begin[axis] = static_cast<int64_t>(fmin(fmax(low, 0.0), size));
      bin.end[axis] = static_cast<int64_t>(fmin(fmax(high, 0.0), size));
      bin.area *= bin.end[axis] - bin.begin[axis];
    }
    return bin;
  }

  // The image of a region matters only if the bin has pixels.
  ANYNPU_HOST_DEVICE float pool(int64_t region, int64_t channel) const {
    const Bin bin = bin_of(region, channel);
    const int64_t image = bin.area > 0 ? regions.image_of(region) : -1;
    if (image < 0) return 0;
    float sum = 0;
    for (int64_t row = bin.begin[1]; row < bin.end[1]; ++row) {
      const float* pixels = x + offset(image, channel, row);
      for (int64_t column = bin.begin[0]; column < bin.end[0]; ++column) sum += pixels[column];
    }
    return sum / static_cast<float>(bin.area);
  }

  // Adds to one plane, which starts as zeros.
  ANYNPU_HOST_DEVICE void spread(int64_t image, int64_t channel) const {
    for (int64_t region = 0; region < regions.count; ++region) {
      const Bin bin = bin_of(region, channel);
      if (bin.area == 0 || regions.image_of(region) != image) continue;
      const float share = x[region * regions.channels + channel] / static_cast<float>(bin.area);
      for (int64_t row = bin.begin[1]; row < bin.end[1]; ++row) {
        float* pixels = y + offset(image, channel, row);
        for (int64_t column = bin.begin[0]; column < bin.end[0]; ++column) pixels[column] += share;
      }
    }
  }

  ANYNPU_HOST_DEVICE int64_t offset(int64_t image, int64_t channel, int64_t row) const {
    return ((image * regions.channels + channel) * regions.height + row) * regions.width;
  }
};

}  // namespace anynpu::ops::detection
