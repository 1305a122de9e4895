#include "base/backoff.h"

#include <vector>

#include "check.h"

using namespace vramgov;

TEST(attempts_that_always_fail_get_rarer_but_never_end) {
  Backoff backoff(0, 8);
  std::vector<int> attempts;
  for (int step = 0; step < 40; ++step) {
    backoff.tick();
    if (!backoff.is_ready()) continue;
    attempts.push_back(step);
    backoff.pause();
  }
  CHECK(attempts == std::vector{0, 1, 2, 4, 8, 16, 24, 32});
}

TEST(a_repeated_pause_does_not_grow_and_a_reset_forgets_all) {
  Backoff backoff(2, 100);
  CHECK(backoff.pause() == 2);
  backoff.tick();
  backoff.repeat_pause();
  backoff.tick();
  CHECK(!backoff.is_ready());
  backoff.tick();
  CHECK(backoff.is_ready() && backoff.pause() == 4);
  backoff.reset();
  CHECK(backoff.is_ready() && backoff.pause() == 2);
}
