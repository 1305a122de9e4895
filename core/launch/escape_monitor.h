// Finding processes of a job that use torch without its limit.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "os/child.h"

namespace vramgov {

// The flag of a Python command that keeps us out of it (-E, -I or -S), or 0.
char isolating_flag(const std::vector<std::string>& command);

struct Escapee {
  std::string command;
  std::optional<int> pid;  // if it is still there
};

// Every Python that we reach maps the board as it starts, so one that has torch mapped and not the
// board has escaped, as it does when its environment is cleared.
class EscapeMonitor {
 public:
  EscapeMonitor(int root_pid, std::string board_name)
      : processes_(root_pid), board_name_(std::move(board_name)) {}

  // Those newly found. `afresh` also looks at processes that were in order, since one may have
  // replaced itself with another program.
  std::vector<Escapee> look(double now_seconds, bool afresh);

 private:
  struct Suspect {
    std::string command;
    double since_seconds = 0;
    int sightings = 0;
  };

  Descendants processes_;
  std::string board_name_;
  std::set<int> settled_;
  std::set<int> reported_;
  std::map<int, Suspect> suspects_;
};

}  // namespace vramgov
