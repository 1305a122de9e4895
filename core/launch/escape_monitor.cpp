#include "launch/escape_monitor.h"

#include <algorithm>
#include <filesystem>
#include <utility>

namespace vramgov {
namespace {

// A .pth file may import torch before we have our turn.
constexpr double kGraceSeconds = 5;
// A table of mappings that changes while it is read may lack a line.
constexpr int kFewestSightings = 2;

}  // namespace

char isolating_flag(const std::vector<std::string>& command) {
  if (!std::filesystem::path(command.at(0)).filename().native().starts_with("python")) return 0;
  for (std::size_t i = 1; i < command.size(); ++i) {
    const std::string& word = command[i];
    if (word.size() < 2 || word[0] != '-' || word[1] == '-') break;
    const std::size_t at = word.find_first_of("EIScmWX");
    if (at == std::string::npos) continue;
    if (word[at] == 'c' || word[at] == 'm') break;
    if (word[at] != 'W' && word[at] != 'X') return word[at];
    if (at + 1 == word.size()) ++i;  // its value is the next word
  }
  return 0;
}

std::vector<Escapee> EscapeMonitor::poll(double now_seconds, bool afresh) {
  const std::vector<int> alive = processes_.list();
  const auto is_gone = [&](int pid) { return !std::ranges::binary_search(alive, pid); };
  std::erase_if(settled_, [&](int pid) { return afresh || is_gone(pid); });
  for (const int pid : alive) {
    if (settled_.contains(pid) || reported_.contains(pid)) continue;
    const std::string mappings = mappings_of(pid);
    if (mappings.find(status_name_) != std::string::npos) {
      settled_.insert(pid);
      suspects_.erase(pid);
    } else if (mappings.find("/libtorch_python.so") != std::string::npos) {
      ++suspects_.try_emplace(pid, Suspect{command_line_of(pid), now_seconds})
            .first->second.sightings;
    }
  }

  std::vector<Escapee> found;
  std::erase_if(suspects_, [&](const auto& entry) {
    const auto& [pid, suspect] = entry;
    if (!is_gone(pid) && now_seconds - suspect.since_seconds < kGraceSeconds) return false;
    if (suspect.sightings >= kFewestSightings) {
      found.push_back({suspect.command, is_gone(pid) ? std::nullopt : std::optional(pid)});
      reported_.insert(pid);
    }
    return true;
  });
  return found;
}

}  // namespace vramgov
