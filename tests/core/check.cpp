#include "check.h"

#include <iostream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace {

auto& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

}  // namespace

bool check::add(const char* name, void (*body)()) noexcept {
  tests().emplace_back(name, body);
  return true;
}

void check::require(bool holds, const char* text, const char* file, int line) {
  if (!holds) throw std::logic_error(std::string(file) + ":" + std::to_string(line) + ": " + text);
}

int main() {
  int failed = 0;
  for (const auto& [name, body] : tests()) {
    try {
      body();
    } catch (const std::exception& error) {
      ++failed;
      std::cerr << name << " failed: " << error.what() << '\n';
    }
  }
  return failed == 0 && !tests().empty() ? 0 : 1;
}
