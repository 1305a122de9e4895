#include "split/routine.h"

#include <random>
#include <vector>

#include "check.h"
#include "split/vigil.h"

using namespace vramgov;

TEST(a_shape_is_expected_once_its_calls_have_repeated) {
  Routine routine;
  routine.watched(1, 10, 7);
  CHECK(!routine.is_expected(1));
  routine.watched(1, 10, 7);
  CHECK(routine.is_expected(1) && !routine.is_expected(2));
  CHECK(routine.recall(1, 10) == 7);
  CHECK(!routine.recall(1, 11) && !routine.is_expected(1));
}

TEST(wrong_guesses_are_rare_however_often_the_calls_change) {
  constexpr int kSteps = 20'000;
  for (const unsigned period : {1U, 2U, 3U, 10U, 100U, 1000U}) {
    std::mt19937 random(period);
    Routine routine;
    std::uint64_t calls = 0;
    int wrong = 0;
    for (int step = 0; step < kSteps; ++step) {
      calls += random() % period == 0 ? 1 : 0;
      if (!routine.is_expected(1)) {
        routine.watched(1, calls, 7);
      } else if (!routine.recall(1, calls)) {
        ++wrong;
        CHECK(!routine.is_expected(1));
      }
    }
    CHECK(wrong < kSteps / 1000);
  }
}

TEST(a_watch_that_always_fails_comes_ever_more_rarely_but_never_ends) {
  Vigil vigil;
  std::vector<int> watched;
  for (int step = 0; step < 600; ++step) {
    vigil.begin_step();
    if (!vigil.is_awake()) continue;
    watched.push_back(step);
    vigil.pause();
    CHECK(!vigil.is_awake());
  }
  CHECK(watched == std::vector{0, 1, 5, 21, 85, 341, 597});
}
