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
  // Gets a valid change, and returns what is granted of it.
  using Handler = std::function<Change(const Change&)>;

  // It can be called from now on, and answers once it has started.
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

// Who a `start` record says that the job is.
struct Recipient {
  std::string address;
  std::string host;
  std::int64_t uid = 0;
};

// Returns what was granted. Throws Error if the job is another user's, elsewhere, or silent.
Change ask(const Recipient& job, const Change& change);

}  // namespace vramgov::journal
