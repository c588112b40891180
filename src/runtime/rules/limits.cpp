#include "runtime/rules/limits.h"

#include <algorithm>

#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"

namespace anynpu::limits {
namespace {

using Claims = std::vector<const Claim*>;

bool names(const Claim& claim, std::string_view name) {
  return std::ranges::find(claim.operators, name) != claim.operators.end();
}

// The claims on one argument that hold for one chip.
class Evidence {
 public:
  Evidence(const Claims& all, std::string_view argument, Families chip) {
    for (const Claim* claim : all) {
      if (claim->argument == argument && (claim->chips & chip) != 0) claims_.push_back(claim);
    }
  }

  DTypeSet named(Strength strength) const {
    DTypeSet dtypes = 0;
    for (const Claim* claim : claims_) dtypes |= claim->strength == strength ? claim->dtypes : 0;
    return dtypes;
  }

  DTypeSet shown_to_work() const {
    return named(Strength::kOnly) | named(Strength::kWorks) | named(Strength::kLists);
  }

  std::vector<Refusal> refusals() const {
    std::vector<Refusal> found;
    for (const Strength strength : {Strength::kNever, Strength::kOnly, Strength::kFails}) {
      for (const Claim* claim : claims_) {
        if (claim->strength != strength) continue;
        DTypeSet dtypes = claim->dtypes;
        if (strength == Strength::kOnly) dtypes = ~dtypes;
        if (strength == Strength::kFails) dtypes &= ~shown_to_work();
        found.push_back({dtypes, &rule_of(*claim), claim});
      }
    }
    return found;
  }

  // The support list knows only these dtypes, and often forgets bfloat16.
  DTypeSet omitted() const {
    static const DTypeSet kKnown = parse_dtypes("floats float64 ints bool complex");
    static const DTypeSet kHalf = parse_dtypes("float16");
    static const DTypeSet kBrain = parse_dtypes("bfloat16");
    const DTypeSet listed = named(Strength::kLists);
    if (listed == 0) return 0;
    return kKnown & ~listed & ((listed & kHalf) != 0 ? ~kBrain : kEveryDType);
  }

 private:
  Claims claims_;
};

// Nearly all evidence is from A2. What it refuses is a warning on a chip of which less is known.
ArgumentLimit weigh(const Claims& all, std::string_view argument, Families chip) {
  const Evidence own(all, argument, chip);
  const Evidence a2(all, argument, kA2);
  ArgumentLimit limit{.argument = argument, .refusals = own.refusals()};
  const DTypeSet refused_on_a2 = ArgumentLimit{.refusals = a2.refusals()}.refused();
  const DTypeSet native = chip == k950 ? parse_dtypes("float8 float8_e8m0fnu float4_e2m1fn_x2") : 0;
  const DTypeSet borrowed = refused_on_a2 & ~own.shown_to_work() & ~native;
  const DTypeSet avoided =
      own.named(Strength::kAvoids) & ~own.named(Strength::kWorks) & ~own.named(Strength::kOnly);
  const DTypeSet working = own.shown_to_work() | a2.shown_to_work();
  limit.doubted = (borrowed | avoided | (own.omitted() & ~working)) & ~limit.refused();
  limit.supported = working & ~limit.doubted & ~limit.refused();
  return limit;
}

void forget(ArgumentLimit& limit, DTypeSet dtypes) {
  for (Refusal& refusal : limit.refusals) refusal.dtypes &= ~dtypes;
  limit.doubted &= ~dtypes;
}

void override_case(Limits& limits, std::string_view when, const ChipProfile::Operator& seen,
                   DTypeSet lacked) {
  for (CaseLimit& one : limits.cases) {
    if (one.when == when) one.dtypes &= ~seen.tried();
  }
  limits.cases.push_back({when, lacked, &rules::kMissingOperator});
  limits.cases.push_back({when, seen.on_cpu, &rules::kCpuFallback});
}

void override_operator(Limits& limits, const ChipProfile::Operator& seen, const Rule& rule) {
  const DTypeSet working = seen.accepted | seen.on_cpu;
  ArgumentLimit& first = limits.arguments.front();
  forget(first, seen.tried());
  first.supported = (first.supported & ~seen.refused) | working;
  if (working != 0) first.refusals.push_back({seen.refused, &rule, nullptr});
  override_case(limits, "", seen, working == 0 ? seen.refused : 0);
  limits.recorded = seen.tried();
  limits.listed = true;
}

void override_by(const ChipProfile& profile, Limits& limits, const Claims& all,
                 std::string_view family, std::string_view overload) {
  // What was seen of a family says nothing of an overload that is known to differ.
  const bool differs = std::ranges::any_of(
      all, [&](const Claim* claim) { return names(*claim, overload) && claim->when.empty(); });
  auto seen = profile.operators.find(overload);
  if (seen == profile.operators.end() && !differs) seen = profile.operators.find(family);
  if (seen != profile.operators.end()) {
    const Rule& rule = family == "cast" ? rules::kCastDtype : rules::kOperatorDtype;
    override_operator(limits, seen->second, rule);
  }
  for (const Claim* claim : all) {
    if (claim->when.empty()) continue;
    seen = profile.operators.find(concat(family, ':', claim->when));
    if (seen == profile.operators.end()) continue;
    override_case(limits, claim->when, seen->second, seen->second.refused);
  }
}

// Whoever waives a whole dtype wants to hear no more of it.
DTypeSet waived_dtypes() {
  DTypeSet dtypes = 0;
  for (const Rule* rule : {&rules::kBFloat16, &rules::kFloat8}) {
    const bool on_this_chip = (rule->chips & settings().chip.family) != 0;
    if (on_this_chip && !applies(*rule)) dtypes |= parse_dtypes(rule->id);
  }
  return dtypes;
}

}  // namespace

Limits limits_of(std::string_view family, std::string_view overload, Families chip,
                 const ChipProfile* profile) {
  Claims all;
  for (const Claim& claim : claims()) {
    if (names(claim, family) || names(claim, overload)) all.push_back(&claim);
  }
  Limits limits{.arguments = {weigh(all, "", chip)}, .listed = !all.empty()};
  for (const Claim* claim : all) {
    if (std::ranges::count(limits.arguments, claim->argument, &ArgumentLimit::argument) == 0) {
      limits.arguments.push_back(weigh(all, claim->argument, chip));
      limits.arguments.back().supported |= limits.arguments.front().supported;
    }
    if (claim->dtypes == 0 && (claim->chips & chip) != 0) {
      limits.cases.push_back({claim->when, kEveryDType, &rule_of(*claim)});
    }
  }
  if (profile != nullptr) override_by(*profile, limits, all, family, overload);
  return limits;
}

Limits active_limits_of(std::string_view family, std::string_view overload) {
  Limits limits = limits_of(family, overload, settings().chip.family, active_profile());
  for (ArgumentLimit& limit : limits.arguments) {
    DTypeSet waived = waived_dtypes() | (applies(rules::kUnlistedCall) ? 0 : limit.doubted);
    DTypeSet decided = 0;
    for (const Refusal& refusal : limit.refusals) {
      if (!applies(*refusal.rule)) waived |= refusal.dtypes & ~decided;
      decided |= refusal.dtypes;
    }
    forget(limit, waived);
  }
  std::erase_if(limits.cases,
                [](const CaseLimit& one) { return one.dtypes == 0 || !applies(*one.rule); });
  return limits;
}

}  // namespace anynpu::limits
