#include "runtime/rules.h"

#include "runtime/hooks.h"
#include "runtime/settings.h"

namespace anynpu {

bool enforced(const Rule& rule, const std::string& detail) {
  const Settings& active = settings();
  if (active.rules == RuleMode::kOff || (rule.chips & active.chip.family) == 0) return false;
  if (active.rules == RuleMode::kEnforce && rule.basis == RuleBasis::kKnown) return true;

  std::string site(rule.id);
  for (const StackFrame& frame : hooks().stack(1)) site += concat(' ', frame.file, ':', frame.line);
  warn_once(site, concat("On ", active.chip.name, ": ", describe(rule, detail)));
  return false;
}

void refuse(const Rule& rule, const std::string& detail, ErrorDomain domain, ErrorCode code) {
  if (enforced(rule, detail)) throw Error(domain, code, describe(rule, detail));
}

std::string describe(const Rule& rule, const std::string& detail) {
  return concat(detail, ". ", rule.remedy, " [chip rule ", rule.id, "]");
}

}  // namespace anynpu
