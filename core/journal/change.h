// Changes to a running job's settings, and their clamping. Pure.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "journal/json.h"
#include "step/policy.h"

namespace vramgov::journal {

enum Setting : std::size_t { kBudget, kMinMicroBatch, kMaxMicroBatch, kKeepFree, kMaxWait };
inline constexpr std::size_t kSettings = 5;

// Bytes, samples or milliseconds; a larger value allows more. kUnlimited is "none", a budget of 0
// is "min", and kDeviceDefault is the `keep_free` of a policy that names none.
using Settings = std::array<std::int64_t, kSettings>;
inline constexpr std::int64_t kDeviceDefault = -1;

// The settings that are to change.
using Change = std::array<std::optional<std::int64_t>, kSettings>;

Settings settings_of(Bytes budget_bytes, const Policy& policy);
Policy policy_of(const Settings& settings);
Settings changed(Settings settings, const Change& change);

// What the program has allowed. A change may narrow its policy, and widen it again up to that.
struct Bounds {
  Policy policy;
  Bytes least_budget_bytes = 0;
  Bytes most_budget_bytes = kUnlimited;
};

// Throws InvalidInput for a change that is empty, or that no job could follow.
void validate(const Change& change);
// The nearest change that is within `bounds` and agrees with the settings that stay.
Change clamp(const Change& asked, const Settings& now, const Bounds& bounds);
// Whether work that fitted `before` might not fit `after`.
bool is_tighter(const Settings& after, const Settings& before);

// "budget 4.00 GiB (2.00 GiB was asked, which the job does not allow), max_micro_batch 8"
std::string describe(const Change& asked, const Change& granted);
// As a JSON object.
std::string json_of(const Change& change);

}  // namespace vramgov::journal
