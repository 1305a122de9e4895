#include "journal/digest.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "journal/record.h"

namespace vramgov::journal {
namespace {

constexpr std::size_t kMostKinds = 32;
// The largest time or step. Beyond it, a whole number of millionths overflows.
constexpr double kLargest = 9e12;

struct Parsed {
  bool is_whole = false;
  std::string_view kind;
  std::optional<double> version, time, step;
  std::array<std::optional<double>, kCurves.size()> values;
};

std::optional<double> sane(std::optional<double> number) {
  return number && *number >= 0 && *number < kLargest ? number : std::nullopt;
}

Parsed parse(std::string_view line) {
  Parsed parsed;
  Members members(line);
  while (members.next()) {
    const std::string_view key = members.key();
    if (const auto* curve = std::ranges::find(kCurves, key); curve != kCurves.end()) {
      std::optional<double> value = members.number();
      if (value && !std::isfinite(*value)) value = std::nan("");
      parsed.values.at(curve - kCurves.begin()) = value.value_or(kGap);
    } else if (key == "v") {
      parsed.version = sane(members.number());
    } else if (key == "kind") {
      parsed.kind = members.value();
    } else if (key == "time") {
      parsed.time = sane(members.number());
    } else if (key == "step") {
      parsed.step = sane(members.number());
    }
  }
  parsed.is_whole = members.is_whole();
  return parsed;
}

}  // namespace

Digest::Digest(std::size_t most_points, std::size_t most_events_of_a_kind)
    : most_events_(most_events_of_a_kind), curves_(kCurves.size(), Series(most_points)) {}

LineKind Digest::add(std::string_view line) {
  last_.line = lines_++;
  const Parsed parsed = parse(line);
  if (!parsed.is_whole || !parsed.version) return LineKind::kDamaged;
  if (*parsed.version > kVersion) {
    add_event("", last_);
    return LineKind::kNewer;
  }
  if (!parsed.time || parsed.kind.empty()) return LineKind::kDamaged;
  if (parsed.kind == "continue") return LineKind::kContinue;

  Point point = last_;
  if (parsed.kind == "start") {
    point.value = kGap;
    for (Series& curve : curves_) {
      if (!curve.empty()) curve.add(point);
    }
  }
  point.microseconds = std::llround(*parsed.time * 1e6);
  if (parsed.step) point.step = std::llround(*parsed.step);
  last_ = point;

  if (parsed.kind != "step" && parsed.kind != "sample") {
    add_event(parsed.kind, point);
    if (parsed.kind == "start") return LineKind::kStart;
    return parsed.kind == "end" ? LineKind::kEnd : LineKind::kEvent;
  }
  for (std::size_t i = 0; i < kCurves.size(); ++i) {
    if (const std::optional<double> value = parsed.values.at(i)) {
      point.value = *value;
      curves_[i].add(point);
    }
  }
  return parsed.kind == "step" ? LineKind::kStep : LineKind::kSample;
}

void Digest::add_event(std::string_view kind, Point point) {
  if (events_.size() >= kMostKinds && !events_.contains(kind)) kind = "";
  point.value = static_cast<double>(point.line);
  events_.try_emplace(std::string(kind), most_events_).first->second.add(point);
}

}  // namespace vramgov::journal
