// The core's test harness. It is this small so that the tests build offline with only a compiler.
#pragma once

#include <string_view>

namespace check {

bool add(const char* name, void (*body)()) noexcept;

// Ends the running test unless `holds`.
void require(bool holds, const char* text, const char* file, int line);

// Whether `body` throws an `Error` whose message contains `part`.
template <class Error, class Body>
bool throws(const Body& body, std::string_view part) {
  try {
    body();
  } catch (const Error& error) {
    return std::string_view(error.what()).find(part) != std::string_view::npos;
  }
  return false;
}

}  // namespace check

#define TEST(name)                                          \
  static void name();                                       \
  static const bool name##_added = check::add(#name, name); \
  static void name()

#define CHECK(...) check::require(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
