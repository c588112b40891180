#include "runtime/findings.h"

#include <algorithm>
#include <atomic>

#include "runtime/hazards.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"

namespace anynpu {
namespace {

std::atomic<const Listener*> g_listener{nullptr};

std::vector<const Rule*> read_waivers() {
  std::vector<const Rule*> known(hazards::kAll.begin(), hazards::kAll.end());
  known.insert(known.end(), rules::kAll.begin(), rules::kAll.end());

  std::vector<const Rule*> waived;
  const std::string ids = lowercase(environment("ANYNPU_WAIVE").value_or(""));
  for (const std::string_view id : split(ids, ',')) {
    if (const auto found = std::ranges::find(known, id, &Rule::id); found != known.end()) {
      waived.push_back(*found);
    } else if (!id.empty()) {
      std::string valid;
      for (const Rule* rule : known) valid += concat(valid.empty() ? "" : ", ", rule->id);
      fail(ErrorCode::kValue, "ANYNPU_WAIVE='", id, "' is not valid. Use any of: ", valid);
    }
  }
  return waived;
}

// By id: each library has its own copy of the table.
bool is_waived(const Rule& rule) {
  return std::ranges::find(waived_rules(), rule.id, &Rule::id) != waived_rules().end();
}

}  // namespace

void set_listener(const Listener* listener) { g_listener = listener; }

const Site* current_site() {
  const Listener* listener = g_listener;
  return listener != nullptr ? listener->locate() : nullptr;
}

void report(const Finding& finding) {
  const Listener* listener = g_listener;
  if (listener != nullptr && !is_waived(*finding.rule)) listener->receive(finding);
}

bool report_rule(const Rule& rule, const std::string& detail) {
  const Listener* listener = g_listener;
  if (listener == nullptr || !listener->takes_rules) return false;
  report({.rule = &rule,
          .message = std::string(rule.summary),
          .remedy = std::string(rule.remedy),
          .evidence = {{.what = detail, .site = listener->locate()}}});
  return true;
}

bool applies(const Rule& rule) {
  const Settings& active = settings();
  return active.rules != RuleMode::kOff && (rule.chips & active.chip.family) != 0 &&
         !is_waived(rule);
}

const std::vector<const Rule*>& waived_rules() {
  static const auto* const waived = new std::vector(read_waivers());
  return *waived;
}

}  // namespace anynpu

// Lets the `anynpu` command refuse a bad setting without the seconds that loading PyTorch takes.
// Returns null if all are valid.
extern "C" ANYNPU_API const char* anynpu_settings_error() {
  thread_local std::string message;
  try {
    anynpu::settings();
    anynpu::waived_rules();
    return nullptr;
  } catch (const anynpu::Error& error) {
    message = error.message();
    return message.c_str();
  }
}

// For the same command: a line for each rule, with tabs between its id, chips, kind, summary and
// remedy.
extern "C" ANYNPU_API const char* anynpu_rule_table() {
  using anynpu::Rule;
  static const auto* const table = [] {
    auto* text = new std::string;
    const auto add = [&](const Rule& rule, std::string_view kind) {
      *text += anynpu::concat(rule.id, '\t', anynpu::family_names(rule.chips), '\t', kind, '\t',
                              rule.summary, '\t', rule.remedy, '\n');
    };
    for (const Rule* rule : anynpu::hazards::kAll) add(*rule, "hazard");
    for (const Rule* rule : anynpu::rules::kAll) {
      add(*rule, rule->basis == anynpu::RuleBasis::kKnown ? "enforced" : "manual");
    }
    return text;
  }();
  return table->c_str();
}
