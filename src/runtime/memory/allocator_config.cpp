#include "runtime/memory/allocator_config.h"

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/error.h"
#include "runtime/settings.h"

namespace anynpu {
namespace {

constexpr size_t kBlockAlignment = 512;

constexpr auto kHardwareFlags = std::to_array<std::string_view>(
    {"multi_stream_lazy_reclaim", "release_lock_on_npumalloc", "pin_memory_expandable_segments",
     "pinned_mem_register", "pinned_use_background_threads"});
constexpr auto kHardwareSizes = std::to_array<std::string_view>(
    {"segment_size_mb", "base_addr_aligned_kb", "pinned_reserve_segment_size_mb",
     "pinned_max_round_threshold_mb", "pinned_max_cached_size_mb"});
constexpr auto kSharedWithCuda = std::to_array<std::string_view>(
    {"expandable_segments", "max_split_size_mb", "max_non_split_rounding_mb",
     "large_segment_size_mb", "garbage_collection_threshold", "roundup_power2_divisions"});

bool listed(const auto& keys, std::string_view key) { return std::ranges::count(keys, key) > 0; }

size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

// One `key:value`.
struct Entry {
  std::string_view key;
  std::string_view value;

  explicit Entry(std::string_view text) {
    const size_t colon = std::min(text.find(':'), text.size());
    key = trim(text.substr(0, colon));
    value = trim(text.substr(std::min(colon + 1, text.size())));
  }

  [[noreturn]] void reject(std::string_view wanted) const {
    fail(ErrorCode::kValue, "allocator setting ", key, " must be ", wanted, ", got '", value, "'");
  }

  bool flag() const {
    if (value != "True" && value != "False") reject("True or False");
    return value == "True";
  }

  size_t number(int64_t least) const {
    const int64_t parsed = parse_int(value).value_or(-1);
    if (parsed < least) reject(concat("a whole number of at least ", least));
    return std::min<int64_t>(parsed, int64_t{1} << 40);
  }

  double fraction(bool with_ends) const {
    const double parsed = parse_real(value).value_or(-1);
    if (with_ends ? parsed >= 0 && parsed <= 1 : parsed > 0 && parsed < 1) return parsed;
    reject(with_ends ? "from 0 to 1" : "above 0 and below 1");
  }

  int64_t divisions() const {
    const size_t parsed = number(0);
    if (parsed != 0 && !std::has_single_bit(parsed)) reject("0 or a power of 2");
    return static_cast<int64_t>(parsed);
  }
};

// Commas inside brackets belong to a value.
std::vector<Entry> entries_of(std::string_view text) {
  std::vector<Entry> entries;
  size_t begin = 0;
  bool in_brackets = false;
  for (size_t i = 0; i <= text.size(); ++i) {
    if (i < text.size() && (text[i] == '[' || text[i] == ']')) in_brackets = text[i] == '[';
    if (i < text.size() && (text[i] != ',' || in_brackets)) continue;
    const std::string_view piece = trim(text.substr(begin, i - begin));
    if (!piece.empty()) entries.emplace_back(piece);
    begin = i + 1;
  }
  return entries;
}

// Either one number, or a list such as [256:1,1024:4,>:8] whose keys are in MiB.
std::map<size_t, int64_t> parse_divisions(const Entry& entry) {
  if (!entry.value.starts_with('[')) return {{AllocatorConfig::kNoLimit, entry.divisions()}};
  if (!entry.value.ends_with(']')) entry.reject("a number or a list in brackets");
  std::map<size_t, int64_t> divisions;
  for (const Entry& step : entries_of(entry.value.substr(1, entry.value.size() - 2))) {
    const int64_t mib = parse_int(step.key).value_or(0);
    if (step.key != ">" && (mib <= 0 || mib > (1 << 30))) entry.reject("a list of size:divisions");
    divisions[step.key == ">" ? AllocatorConfig::kNoLimit : mib << 21] = step.divisions();
  }
  return divisions;
}

void apply(const Entry& entry, AllocatorConfig& config) {
  const std::string_view key = entry.key;
  if (key == "expandable_segments") {
    config.expandable_segments = entry.flag();
  } else if (key == "throw_on_npumalloc_oom") {
    config.counts_rejections = entry.flag();
  } else if (key == "max_split_size_mb") {
    config.max_split_bytes = entry.number(20) << 20;
  } else if (key == "max_non_split_rounding_mb") {
    config.max_non_split_rounding_bytes = entry.number(20) << 20;
  } else if (key == "large_segment_size_mb") {
    config.large_segment_bytes = entry.number(11) << 20;
  } else if (key == "garbage_collection_threshold") {
    config.garbage_collection_threshold = entry.fraction(false);
  } else if (key == "per_process_memory_fraction") {
    config.memory_fraction = entry.fraction(true);
  } else if (key == "roundup_power2_divisions") {
    config.roundup_divisions = parse_divisions(entry);
  } else {
    if (listed(kHardwareFlags, key)) {
      entry.flag();
    } else if (listed(kHardwareSizes, key)) {
      entry.number(0);
    } else if (key != "page_size") {
      fail(ErrorCode::kValue, "Unrecognized CachingAllocator option: ", key);
    }
    config.without_effect.emplace_back(key);
  }
}

}  // namespace

AllocatorConfig AllocatorConfig::parse(std::string_view text) {
  AllocatorConfig config;
  for (const Entry& entry : entries_of(text)) {
    apply(entry, config);
    if (listed(kSharedWithCuda, entry.key)) {
      config.for_cuda += concat(config.for_cuda.empty() ? "" : ",", entry.key, ':', entry.value);
    }
  }
  if (config.expandable_segments &&
      (config.max_split_bytes != kNoLimit || config.garbage_collection_threshold > 0)) {
    fail(ErrorCode::kValue, "allocator setting expandable_segments cannot be combined with ",
         "max_split_size_mb or garbage_collection_threshold");
  }
  return config;
}

AllocatorConfig AllocatorConfig::from_environment() {
  const std::string own = environment("PYTORCH_NPU_ALLOC_CONF").value_or("");
  const std::string general = environment("PYTORCH_ALLOC_CONF").value_or("");
  if (!own.empty() && !general.empty()) {
    fail(ErrorCode::kValue, "PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF are both set; use one");
  }
  return parse(own + general);
}

size_t AllocatorConfig::block_size(size_t requested) const {
  static const size_t kPadding = settings().chip.family == k950 ? 0 : 32;
  const size_t size = requested + kPadding;
  size_t step = kBlockAlignment;
  if (const auto found = roundup_divisions.upper_bound(size);
      found != roundup_divisions.end() && found->second > 1) {
    step = std::max(step, std::bit_floor(size) / found->second);
  }
  return round_up(size, step);
}

}  // namespace anynpu
