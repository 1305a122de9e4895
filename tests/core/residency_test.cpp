#include "savings/residency.h"

#include <random>

#include "check.h"
#include "step/shortfall.h"

using namespace vramgov;
using namespace vramgov::plan;

namespace {

Bytes bytes_away(const std::vector<Group>& groups, const std::vector<Home>& homes) {
  Bytes bytes = 0;
  for (std::size_t index = 0; index < groups.size(); ++index) {
    if (homes[index] != Home::kDevice) bytes += groups[index].bytes();
  }
  return bytes;
}

Room room_within(Bytes budget_bytes, Bytes overhead_bytes) {
  Room room;
  room.ceiling_bytes = room.cap_bytes = budget_bytes - overhead_bytes;
  room.overhead_bytes = overhead_bytes;
  return room;
}

}  // namespace

TEST(evicting_frees_enough_and_returning_takes_no_more_than_is_spare) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Group> groups(1 + random() % 40);
    Bytes movable_bytes = 0;
    for (Group& group : groups) {
      group.weight_bytes = 1 + random() % 100;
      group.state_bytes = random() % 2 * 2 * group.weight_bytes;
      group.is_movable = random() % 5 > 0;
      movable_bytes += group.is_movable ? group.bytes() : 0;
    }
    const std::vector all_there(groups.size(), Home::kDevice);
    const Bytes lack_bytes = random() % (movable_bytes + 100);
    const auto homes = homes_after_evicting(groups, all_there, lack_bytes, kUnlimited);
    const Bytes away_bytes = bytes_away(groups, homes);
    CHECK(away_bytes >= std::min(lack_bytes, movable_bytes) && away_bytes <= movable_bytes);
    CHECK(away_bytes < lack_bytes + 300);
    CHECK(bytes_away(groups, homes_after_evicting(groups, all_there, lack_bytes, 200)) <= 200);

    const Bytes spare_bytes = random() % (away_bytes + 50);
    const Bytes left_bytes =
        bytes_away(groups, homes_after_returning(groups, homes, spare_bytes, 30));
    CHECK(left_bytes == 0 ? away_bytes <= spare_bytes
                          : away_bytes - left_bytes <= std::max<Bytes>(spare_bytes - 30, 0));
    CHECK(spare_bytes - 30 - (away_bytes - left_bytes) < 300 || left_bytes == 0);
  }
}

TEST(evicted_blocks_alternate_with_those_that_stay) {
  const std::vector groups(32, Group{.weight_bytes = 10, .is_movable = true});
  const auto homes =
      homes_after_evicting(groups, std::vector(groups.size(), Home::kDevice), 80, kUnlimited);
  for (std::size_t index = 1; index < homes.size(); ++index) {
    CHECK(homes[index] == Home::kDevice || homes[index - 1] == Home::kDevice);
  }
}

TEST(a_call_is_traced_only_when_it_may_not_fit) {
  CallNeed need;
  CHECK(!need.is_worth_tracing(kMiB, kGiB) && need.is_worth_tracing(4 * kMiB, kGiB));
  need.traced(4 * kMiB, 100 * kMiB);
  CHECK(!need.is_worth_tracing(4 * kMiB, 0) && !need.is_worth_tracing(8 * kMiB, kGiB));
  CHECK(need.is_worth_tracing(16 * kMiB, kGiB) && need.likely_bytes(2 * kMiB) == 50 * kMiB);
}

TEST(the_budget_that_a_floor_names_is_accepted_and_a_fifth_less_is_not) {
  std::mt19937_64 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 1000; ++trial) {
    const bool on_gpu = trial % 2 == 0;
    const Bytes overhead_bytes = on_gpu ? 300 * kMiB : 0;
    const Bytes peak_bytes = kMiB + random() % (kMiB << random() % 16);
    const StepFloor floor{peak_bytes, static_cast<Bytes>(random() % peak_bytes), on_gpu, true};
    const Bytes budget_bytes = floor.budget_bytes(room_within(kUnlimited, overhead_bytes));
    CHECK(parse_size(format_size(budget_bytes), "size") == budget_bytes);
    CHECK(budget_bytes - overhead_bytes >= peak_bytes);
    CHECK(!floor.is_refused(room_within(budget_bytes, overhead_bytes), false));
    CHECK(floor.is_refused(room_within(budget_bytes * 4 / 5, overhead_bytes), false));
  }
}
