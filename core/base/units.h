// Sizes and durations, as people type and read them.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <string_view>

namespace vramgov {

using Bytes = std::int64_t;

inline constexpr Bytes kKiB = Bytes{1} << 10;
inline constexpr Bytes kMiB = Bytes{1} << 20;
inline constexpr Bytes kGiB = Bytes{1} << 30;
// Larger than any memory, yet a few of them add up without overflow.
inline constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max() / 8;

// "8G", "8 GB" and "8gib" all mean 8 * 2^30. Throws InvalidInput, which calls the value `what`.
Bytes parse_size(std::string_view text, std::string_view what);

// A size, or a share like "80%" of `total_bytes()`, which is called only for a share.
Bytes parse_budget(std::string_view text, std::string_view what,
                   const std::function<Bytes()>& total_bytes);

// "90", "90s", "1.5 min", "1h30m", "1:30:00". Throws InvalidInput, which calls the value `what`.
double parse_seconds(std::string_view text, std::string_view what);

// Tokens or samples: "512", or "32k" for 32768. Throws InvalidInput, which calls the value `what`.
std::int64_t parse_length(std::string_view text, std::string_view what);

// "1.50 GiB"
std::string format_size(Bytes bytes);

}  // namespace vramgov
