#include "runtime/chip_profile.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "runtime/error.h"

namespace anynpu {
namespace {

constexpr std::string_view kProfileHeading = "anynpu-profile";
constexpr std::string_view kProfileVersion = "1";
constexpr uintmax_t kMaxProfileBytes = 1 << 20;

std::string read_profile_text(const std::string& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) fail(ErrorCode::kNotFound, "it cannot be read: ", error.message());
  if (size > kMaxProfileBytes) fail(ErrorCode::kValue, "it is larger than 1 MiB, unlike a profile");
  std::string text(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text))) {
    fail(ErrorCode::kNotFound, "it cannot be read");
  }
  std::ranges::replace(text, '\t', ' ');
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

bool is_printable(std::string_view line) {
  return std::ranges::all_of(line, [](unsigned char c) { return c >= ' ' && c <= '~'; });
}

// Takes the first word off the line.
std::string_view take_word(std::string_view& line) {
  const std::string_view word = line.substr(0, line.find(' '));
  line = trim(line.substr(word.size()));
  return word;
}

void check_heading(std::string_view line) {
  if (!is_printable(line) || take_word(line) != kProfileHeading) {
    fail(ErrorCode::kValue, "a profile is UTF-8 text that starts with '", kProfileHeading, ' ',
         kProfileVersion, "', as the script of `anynpu record` writes it");
  }
  if (line != kProfileVersion) {
    fail(ErrorCode::kValue, "its version is '", line.substr(0, 20), "', and this anynpu reads ",
         kProfileVersion, ". Upgrade anynpu, or record again");
  }
}

void add_outcome(ChipProfile& profile, std::string_view name, std::string_view rest) {
  const std::string_view verb = take_word(rest);
  ChipProfile::Operator& recorded = profile.operators[std::string(name)];
  DTypeSet* dtypes = nullptr;
  if (verb == "accepts") dtypes = &recorded.accepted;
  if (verb == "refuses" || verb == "crashes") dtypes = &recorded.refused;
  if (verb == "falls-back") dtypes = &recorded.on_cpu;
  if (dtypes == nullptr) {
    fail(ErrorCode::kValue, "expected accepts, refuses, crashes or falls-back after '",
         name.substr(0, 60), "'");
  }
  const DTypeSet added = parse_dtypes(rest);
  if (const DTypeSet twice = added & recorded.tried() & ~*dtypes; twice != 0) {
    fail(ErrorCode::kValue, name, " has two outcomes for ", dtype_names(twice).front());
  }
  *dtypes |= added;
}

void add_line(ChipProfile& profile, std::string_view line) {
  if (!is_printable(line)) {
    fail(ErrorCode::kValue, "only a comment can have characters other than printable ASCII");
  }
  const std::string_view key = take_word(line);
  if (key == "chip") {
    profile.chip = line;
  } else if (key == "cann") {
    profile.cann = line;
  } else if (key != "torch" && key != "torch_npu") {
    add_outcome(profile, key, line);
  }
}

ChipProfile parse_profile(std::string_view text) {
  ChipProfile profile;
  bool begun = false;
  bool ended = false;
  int number = 0;
  for (const std::string_view line : split(text, '\n')) {
    ++number;
    if (line.empty() || line.starts_with('#')) continue;
    try {
      if (!begun) {
        check_heading(line);
        begun = true;
      } else if (ended) {
        fail(ErrorCode::kValue, "there is more after the line 'end'");
      } else if (line == "end") {
        ended = true;
      } else {
        add_line(profile, line);
      }
    } catch (const Error& error) {
      fail(ErrorCode::kValue, "line ", number, ": ", error.message());
    }
  }
  if (!begun) fail(ErrorCode::kValue, "it is empty");
  if (!ended) fail(ErrorCode::kValue, "it was cut short: its last line is not 'end'");
  if (profile.chip.empty()) fail(ErrorCode::kValue, "it has no line that names the chip");
  return profile;
}

}  // namespace

ChipProfile read_profile(const std::string& path) {
  try {
    return parse_profile(read_profile_text(path));
  } catch (const Error& error) {
    fail(error.code(), "'", path, "' is not a usable profile: ", error.message());
  }
}

const ChipProfile* active_profile() {
  static const ChipProfile* const profile = []() -> const ChipProfile* {
    const std::string path = environment("ANYNPU_PROFILE").value_or("");
    try {
      return path.empty() ? nullptr : new ChipProfile(read_profile(path));
    } catch (const Error& error) {
      fail(error.code(), "ANYNPU_PROFILE=", error.message());
    }
  }();
  return profile;
}

}  // namespace anynpu
