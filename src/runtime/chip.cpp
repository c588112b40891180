#include "runtime/chip.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "runtime/text.h"

namespace anynpu {
namespace {

struct Profile {
  std::string_view name;  // Without the leading "Ascend".
  Families family;
  int soc_version;
  uint64_t memory_mib;
  int cube_cores;
  int vector_cores;
  uint64_t l2_cache_mib;
};

// Names and SoC numbers are torch_npu's. Sizes and core counts follow public reports where there
// are any; the rest are estimates from the nearest relative.
constexpr auto kProfiles = std::to_array<Profile>({
    {"910PremiumA", k910A, 100, 32768, 32, 32, 32}, {"910ProA", k910A, 101, 32768, 32, 32, 32},
    {"910A", k910A, 102, 32768, 32, 32, 32},        {"910ProB", k910A, 103, 32768, 30, 30, 32},
    {"910B", k910A, 104, 32768, 30, 30, 32},        {"310P1", k310P, 200, 21527, 8, 7, 16},
    {"310P2", k310P, 201, 21527, 8, 7, 16},         {"310P3", k310P, 202, 21527, 8, 7, 16},
    {"310P4", k310P, 203, 21527, 8, 7, 16},         {"310P5", k310P, 204, 21527, 8, 7, 16},
    {"310P7", k310P, 205, 21527, 8, 7, 16},         {"910B1", kA2, 220, 65536, 24, 48, 192},
    {"910B2", kA2, 221, 65536, 24, 48, 192},        {"910B2C", kA2, 222, 62432, 24, 48, 192},
    {"910B3", kA2, 223, 65536, 20, 40, 192},        {"910B4", kA2, 224, 32768, 20, 40, 96},
    {"910B4-1", kA2, 225, 65536, 20, 40, 96},       {"310B1", k310B, 240, 8192, 1, 1, 4},
    {"310B2", k310B, 241, 8192, 1, 1, 4},           {"310B3", k310B, 242, 8192, 1, 1, 4},
    {"310B4", k310B, 243, 8192, 1, 1, 4},           {"910_9391", kA3, 250, 62740, 24, 48, 192},
    {"910_9392", kA3, 251, 62740, 24, 48, 192},     {"910_9381", kA3, 252, 62740, 24, 48, 192},
    {"910_9382", kA3, 253, 62740, 24, 48, 192},     {"910_9372", kA3, 254, 62740, 20, 40, 192},
    {"910_9362", kA3, 255, 62740, 20, 40, 192},     {"910_9363", kA3, 256, 62740, 20, 40, 192},
    {"950DT_9582", k950, 260, 131072, 32, 64, 128},
});

constexpr std::string_view kPrefix = "Ascend";

constexpr auto kShortNames = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"a2", "910B3"}, {"a3", "910_9382"}, {"950", "950DT_9582"}, {"310p", "310P3"}});

Chip chip_of(const Profile& profile, std::string_view name) {
  return {.name = concat(kPrefix, name),
          .family = profile.family,
          .soc_version = profile.soc_version,
          .memory_bytes = profile.memory_mib << 20,
          .cube_cores = profile.cube_cores,
          .vector_cores = profile.vector_cores,
          .l2_cache_bytes = profile.l2_cache_mib << 20};
}

}  // namespace

std::optional<Chip> find_chip(std::string_view name) {
  std::string wanted = lowercase(name);
  for (const auto& [short_name, full_name] : kShortNames) {
    if (wanted == short_name) wanted = lowercase(concat(kPrefix, full_name));
  }
  for (const Profile& profile : kProfiles) {
    if (wanted == lowercase(concat(kPrefix, profile.name))) return chip_of(profile, profile.name);
  }
  // Every name that starts like this is a 950.
  const auto in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  if (!wanted.starts_with("ascend950") || !std::ranges::all_of(wanted, in_name)) return {};
  std::ranges::transform(wanted, wanted.begin(), [](unsigned char c) { return std::toupper(c); });
  return chip_of(kProfiles.back(), std::string_view(wanted).substr(kPrefix.size()));
}

std::string known_chip_names() {
  std::string names = "A2, A3, 950, 310P";
  for (const Profile& profile : kProfiles) names += concat(", ", kPrefix, profile.name);
  return names;
}

std::string family_names(Families families) {
  if (families == kAllFamilies) return "all";
  constexpr std::array kNames{"910A", "310P", "310B", "A2", "A3", "950"};
  std::string names;
  for (size_t bit = 0; bit < kNames.size(); ++bit) {
    if ((families & (1U << bit)) != 0) names += concat(names.empty() ? "" : ", ", kNames[bit]);
  }
  return names;
}

}  // namespace anynpu
