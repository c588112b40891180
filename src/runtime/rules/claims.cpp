#include "runtime/rules/claims.h"

#include <algorithm>
#include <array>

#include "runtime/error.h"
#include "runtime/rule_table.h"

namespace anynpu::limits {
namespace {

constexpr std::string_view kOperatorsText =
#include "operators.txt.inc"
    ;
constexpr std::string_view kSourcesText =
#include "sources.txt.inc"
    ;

constexpr auto kStrengthNames = std::to_array<std::string_view>(
    {"only", "never", "works", "lists", "fails", "avoids", "lacks", "cpu"});

// The cells of each line that is no comment. Those left off its end are empty.
std::vector<std::vector<std::string_view>> rows_of(std::string_view text, size_t columns) {
  std::vector<std::vector<std::string_view>> rows;
  for (const std::string_view line : split(text, '\n')) {
    if (line.empty() || line.starts_with('#')) continue;
    rows.push_back(split(line, '|'));
    rows.back().resize(columns);
  }
  return rows;
}

Families parse_families(std::string_view words) {
  if (words == "all") return kAllFamilies;
  static const std::array<std::string, 6> kNames{family_names(k910A), family_names(k310P),
                                                 family_names(k310B), family_names(kA2),
                                                 family_names(kA3),   family_names(k950)};
  Families families = 0;
  for (const std::string_view word : split(words, ' ')) {
    const auto* found = std::ranges::find(kNames, word);
    if (found == kNames.end()) fail(ErrorCode::kInternal, "operators.txt: no chip is ", word);
    families |= 1U << static_cast<unsigned>(found - kNames.begin());
  }
  return families;
}

Claim parse_claim(const std::vector<std::string_view>& cells) {
  const auto* strength = std::ranges::find(kStrengthNames, cells[3]);
  if (strength == kStrengthNames.end()) {
    fail(ErrorCode::kInternal, "operators.txt: no claim is ", cells[3]);
  }
  const bool is_case = cells[4].find('-') != std::string_view::npos;
  std::vector<std::string_view> refusal = split(cells[6], ':');
  refusal.resize(2);
  return {.operators = split(cells[0], ' '),
          .argument = cells[1],
          .chips = parse_families(cells[2]),
          .strength = static_cast<Strength>(strength - kStrengthNames.begin()),
          .dtypes = is_case ? 0 : parse_dtypes(cells[4]),
          .when = is_case ? cells[4] : "",
          .source = cells[5],
          .kernel = refusal[0],
          .words = refusal[1]};
}

}  // namespace

const std::vector<Claim>& claims() {
  static const auto* const all = [] {
    std::vector<Claim> parsed;
    for (const auto& cells : rows_of(kOperatorsText, 7)) parsed.push_back(parse_claim(cells));
    return new std::vector(std::move(parsed));
  }();
  return *all;
}

const std::vector<Source>& sources() {
  static const auto* const all = [] {
    std::vector<Source> parsed;
    for (const auto& cells : rows_of(kSourcesText, 4)) {
      parsed.push_back({cells[0], cells[1], cells[2], cells[3]});
    }
    return new std::vector(std::move(parsed));
  }();
  return *all;
}

std::string_view name_of(Strength strength) {
  return kStrengthNames.at(static_cast<size_t>(strength));
}

const Rule& rule_of(const Claim& claim) {
  switch (claim.strength) {
    case Strength::kLacks: return rules::kMissingOperator;
    case Strength::kCpu: return rules::kCpuFallback;
    case Strength::kWorks:
    case Strength::kLists:
    case Strength::kAvoids:
      return claim.when == "rank-8" ? rules::kOperatorRank : rules::kUnlistedCall;
    default: break;
  }
  if (claim.operators.front() == "cast") return rules::kCastDtype;
  return claim.source == "products" ? rules::kFloat64Matmul : rules::kOperatorDtype;
}

}  // namespace anynpu::limits
