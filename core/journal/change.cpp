#include "journal/change.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <sstream>

#include "base/error.h"

namespace vramgov::journal {
namespace {

constexpr std::array<std::string_view, kSettings> kNames = {
    "budget", "min_micro_batch", "max_micro_batch", "keep_free", "max_wait"};
constexpr std::array<std::string_view, kSettings> kKeys = {
    "budget_bytes", "min_micro_batch", "max_micro_batch", "keep_free_bytes", "max_wait_ms"};
constexpr std::int64_t kMostSamples = std::numeric_limits<int>::max();

std::string text_of(std::size_t setting, std::int64_t value) {
  if (value >= kUnlimited) return "none";
  if (setting == kBudget) return value == 0 ? "min" : format_size(value);
  if (setting == kKeepFree) return value == kDeviceDefault ? "default" : format_size(value);
  if (setting != kMaxWait) return std::to_string(value);
  return (std::ostringstream() << static_cast<double>(value) / 1e3 << " s").str();
}

}  // namespace

Settings settings_of(Bytes budget_bytes, const Policy& policy) {
  const double wait_ms = policy.max_wait_seconds * 1e3;
  return {budget_bytes, policy.min_micro_batch,
          policy.max_micro_batch ? *policy.max_micro_batch : kUnlimited,
          policy.keep_free_bytes.value_or(kDeviceDefault),
          wait_ms < static_cast<double>(kUnlimited) ? std::llround(wait_ms) : kUnlimited};
}

Policy policy_of(const Settings& settings) {
  Policy policy;
  policy.min_micro_batch = static_cast<int>(std::min(settings[kMinMicroBatch], kMostSamples));
  if (settings[kMaxMicroBatch] <= kMostSamples) policy.max_micro_batch = settings[kMaxMicroBatch];
  if (settings[kKeepFree] != kDeviceDefault) policy.keep_free_bytes = settings[kKeepFree];
  policy.max_wait_seconds = settings[kMaxWait] < kUnlimited
                                ? static_cast<double>(settings[kMaxWait]) / 1e3
                                : std::numeric_limits<double>::infinity();
  return policy;
}

Settings changed(Settings settings, const Change& change) {
  for (std::size_t i = 0; i < kSettings; ++i)
    settings.at(i) = change.at(i).value_or(settings.at(i));
  return settings;
}

void validate(const Change& change) {
  if (change == Change{}) throw InvalidInput("Nothing to change. Give --budget, for example.");
  for (std::size_t i = 0; i < kSettings; ++i) {
    const std::int64_t least = i == kKeepFree                  ? kDeviceDefault
                               : i == kBudget || i == kMaxWait ? 0
                                                               : 1;
    const std::int64_t most = i == kMinMicroBatch ? kMostSamples : kUnlimited;
    if (const std::int64_t value = change.at(i).value_or(least); value < least || value > most) {
      throw InvalidInput(std::string(kNames.at(i)) + " must be from " + std::to_string(least) +
                         " to " + std::to_string(most) + ", not " + std::to_string(value) + ".");
    }
  }
  vramgov::validate(policy_of(changed(settings_of(kUnlimited, {}), change)));
}

Change clamp(const Change& asked, const Settings& now, const Bounds& bounds) {
  const Settings own = settings_of(kUnlimited, bounds.policy);
  Change granted = asked;
  const auto keep_within = [&](Setting setting, std::int64_t least, std::int64_t most) {
    if (auto& value = granted.at(setting)) value = std::min(std::max(*value, least), most);
  };
  keep_within(kBudget, bounds.least_budget_bytes, bounds.most_budget_bytes);
  keep_within(kMaxMicroBatch, (asked[kMinMicroBatch] ? own : now)[kMinMicroBatch],
              own[kMaxMicroBatch]);
  keep_within(kMinMicroBatch, own[kMinMicroBatch], changed(now, granted)[kMaxMicroBatch]);
  // The device's default may be below what the program keeps free.
  keep_within(kKeepFree, own[kKeepFree], kUnlimited);
  keep_within(kMaxWait, 0, own[kMaxWait]);
  return granted;
}

bool is_tighter(const Settings& after, const Settings& before) {
  return after[kBudget] < before[kBudget] || after[kMinMicroBatch] > before[kMinMicroBatch] ||
         after[kKeepFree] > before[kKeepFree];
}

std::string describe(const Change& asked, const Change& granted) {
  std::string text;
  for (std::size_t i = 0; i < kSettings; ++i) {
    const std::optional<std::int64_t> value = granted.at(i);
    if (!value) continue;
    text.append(text.empty() ? "" : ", ")
        .append(kNames.at(i))
        .append(" ")
        .append(text_of(i, *value));
    if (const std::int64_t wish = asked.at(i).value_or(*value); wish != *value) {
      text += " (clamped: " + text_of(i, wish) + " is outside the job's policy or limit)";
    }
  }
  return text;
}

std::string json_of(const Change& change) {
  Fields fields;
  for (std::size_t i = 0; i < kSettings; ++i) {
    if (const std::optional<std::int64_t> value = change.at(i)) {
      const bool is_none = *value >= kUnlimited || *value == kDeviceDefault;
      fields.add(kKeys.at(i), is_none ? std::nullopt : value);
    }
  }
  return std::string("{").append(fields.text(), fields.text().empty() ? 0 : 1).append("}");
}

}  // namespace vramgov::journal
