// Says what changed from one step to the next, and why.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "journal/record.h"

namespace vramgov::journal {

// What a step's split depended on, beside what its record has.
struct Circumstances {
  Bytes planned_bytes = 0;  // the room that it was planned for
  std::int64_t elements_per_sample = 0;
  bool is_trimmed = false;  // so that its pieces depend on its padding
  int policy = 0;           // another number whenever the policy changes
};

struct Event {
  std::string kind;
  std::string text;
  Fields fields = {};
};

// Pure. Not thread-safe.
class ChangeExplainer {
 public:
  // Sets the step's `cause`. A micro-batch that only follows the batch's shape is no event.
  std::vector<Event> tell(Step& step, const Circumstances& now);

 private:
  struct Moment {
    Step step;
    Circumstances circumstances;
  };
  struct Reason {
    std::string_view cause;
    std::string text;
  };

  static Reason explain(const Moment& before, const Moment& now);

  std::optional<Moment> last_;
};

}  // namespace vramgov::journal
