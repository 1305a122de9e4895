#include "base/units.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <span>

#include "base/error.h"

namespace vramgov {
namespace {

struct Unit {
  std::string_view spellings;  // each between two bars
  double factor;
};

constexpr std::array kSizeUnits{
    Unit{"||b|byte|bytes|", 1},    Unit{"|k|kb|ki|kib|", 0x1p10}, Unit{"|m|mb|mi|mib|", 0x1p20},
    Unit{"|g|gb|gi|gib|", 0x1p30}, Unit{"|t|tb|ti|tib|", 0x1p40},
};
constexpr std::array kTimeUnits{
    Unit{"|ms|", 1e-3},
    Unit{"||s|sec|secs|second|seconds|", 1},
    Unit{"|m|min|mins|minute|minutes|", 60},
    Unit{"|h|hr|hrs|hour|hours|", 3600},
    Unit{"|d|day|days|", 86400},
};

std::string_view strip(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

double parse(std::string_view text, std::string_view what, std::span<const Unit> units,
             std::string_view examples) {
  const auto invalid = [&](const std::string& cause) {
    return InvalidInput(std::string(what) + " \"" + std::string(strip(text)) + "\" " + cause +
                        ". Write it like " + std::string(examples) + ".");
  };
  const std::string_view body = strip(text);
  double number = 0;
  const auto [rest, failure] = std::from_chars(body.begin(), body.end(), number);
  if (failure != std::errc{} || std::isnan(number)) throw invalid("does not start with a number");
  if (number < 0) throw invalid("is negative");

  std::string name(strip({rest, body.end()}));
  if (name.starts_with(',')) throw invalid("has a comma, which may mean decimals or thousands");
  const std::string typed = name;
  for (char& letter : name) letter = std::tolower(static_cast<unsigned char>(letter));
  for (const Unit& unit : units) {
    if (name.find('|') == std::string::npos &&
        unit.spellings.find("|" + name + "|") != std::string_view::npos) {
      return number * unit.factor;
    }
  }
  throw invalid("has the unknown unit \"" + typed + "\"");
}

}  // namespace

Bytes parse_size(std::string_view text, std::string_view what) {
  const double bytes = parse(text, what, kSizeUnits, R"("8GiB" or "512 MiB")");
  if (bytes >= static_cast<double>(kUnlimited)) {
    throw InvalidInput(std::string(what) + " \"" + std::string(text) + "\" is too large.");
  }
  return std::llround(bytes);
}

double parse_seconds(std::string_view text, std::string_view what) {
  return parse(text, what, kTimeUnits, R"("30s", "10min" or "1h")");
}

std::string format_size(Bytes bytes) {
  if (std::abs(bytes) < kKiB) return std::to_string(bytes) + " B";
  constexpr std::array kNames{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; std::abs(value) >= 1024 && unit + 1 < kNames.size(); ++unit) value /= 1024;
  std::array<char, 40> text{};
  const int length = std::snprintf(text.data(), text.size(), "%.2f %s", value, kNames.at(unit));
  return {text.data(), static_cast<std::size_t>(length)};
}

}  // namespace vramgov
