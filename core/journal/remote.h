// Carries a change from `vramgov set` to a running job of the same user, on the same machine.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "journal/change.h"

namespace vramgov::journal {

// Answers on a thread of its own, so a long step does not keep the caller waiting.
class Listener {
 public:
  // Is given a valid change, and returns the part of it that is granted.
  using Handler = std::function<Change(const Change&)>;

  // The socket accepts calls at once. They are answered after `start`.
  Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  const std::string& address() const { return address_; }
  void start(Handler handler);

 private:
  struct State;

  std::string address_;
  std::unique_ptr<State> state_;
};

// The job's identity, as its `start` record gives it.
struct Recipient {
  std::string address;
  std::string host;
  std::int64_t uid = 0;
};

// Returns what was granted. Throws Error if the job is another user's, elsewhere, or silent.
Change ask(const Recipient& job, const Change& change);

}  // namespace vramgov::journal
