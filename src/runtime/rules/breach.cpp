#include "runtime/rules/breach.h"

#include <unistd.h>

#include <ctime>
#include <iomanip>
#include <stdexcept>

#include "runtime/findings.h"
#include "runtime/hooks.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"

namespace anynpu::limits {
namespace {

Breach doubt(const ArgumentLimit& limit, std::string_view parameter, DTypeSet seen) {
  const std::vector<std::string_view> name = dtype_names(seen);
  std::string detail = concat(parameter, " of ", name.empty() ? "this dtype" : name.front(),
                              " is not on upstream's support list");
  const char* separator = ", which has ";
  for (const std::string_view supported : dtype_names(limit.supported)) {
    detail += concat(separator, supported);
    separator = ", ";
  }
  return {.rule = &rules::kUnlistedCall, .detail = std::move(detail)};
}

std::string in_ascends_frame(std::string_view op, const Breach& breach) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  return concat(op, ": NPU function error: call ",
                breach.kernel.empty() ? "its aclnn function" : breach.kernel,
                " failed, error code is 161002", error_suffix(ErrorDomain::kPta, ErrorCode::kAcl),
                "\n[PID: ", getpid(), "] ", std::put_time(&local, "%Y-%m-%d-%H:%M:%S"),
                " AclNN_Parameter_Error(EZ1001): ", describe(*breach.rule, breach.detail));
}

}  // namespace

std::string not_implemented(std::string_view parameter, DTypeSet seen, DTypeSet supported) {
  const std::string name = cann_dtype_names(seen);
  return concat(parameter, " not implemented for ", name.empty() ? "DT_UNDEFINED" : name,
                ", should be in dtype support list [", cann_dtype_names(supported & ~seen), ",]");
}

std::optional<Breach> find_breach(const ArgumentLimit& limit, std::string_view parameter,
                                  DTypeSet seen, bool older_kernels) {
  for (const Refusal& refusal : limit.refusals) {
    if ((refusal.dtypes & seen) == 0) continue;
    Breach breach{.rule = refusal.rule,
                  .detail = not_implemented(parameter, seen, limit.supported)};
    if (refusal.claim == nullptr) return breach;
    if (older_kernels && refusal.rule == &rules::kOperatorDtype) {
      return doubt(limit, parameter, seen);
    }
    breach.kernel = refusal.claim->kernel;
    if (!refusal.claim->words.empty()) breach.detail += concat(". ", refusal.claim->words);
    return breach;
  }
  if ((limit.doubted & seen) == 0) return std::nullopt;
  return doubt(limit, parameter, seen);
}

std::optional<Breach> find_cast_breach(DTypeSet from, DTypeSet to) {
  static const auto* const limit =
      new ArgumentLimit(active_limits_of("cast", "cast.default").arguments.front());
  static const DTypeSet kRuled = limit->refused() | limit->doubted;
  if (from == to || ((from | to) & kRuled) == 0) return std::nullopt;
  const bool blames_source = (from & kRuled) != 0 && (to & limit->refused()) == 0;
  return blames_source ? find_breach(*limit, "self", from)
                       : find_breach(*limit, "The param dtype", to);
}

void announce(std::string_view op, const Breach& breach) {
  const Rule& rule = *breach.rule;
  const std::string detail = concat(op, ": ", breach.detail);
  if (rule.basis == RuleBasis::kManual) {
    if (!applies(rule) || report_rule(rule, detail)) return;
    warn_once(detail, concat("On ", settings().chip.name, ": ", describe(rule, detail)));
    return;
  }
  try {
    refuse(rule, detail);
  } catch (const Error&) {
    throw std::runtime_error(in_ascends_frame(op, breach));
  }
}

}  // namespace anynpu::limits
