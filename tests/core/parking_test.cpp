#include "step/parking.h"

#include "check.h"

using namespace vramgov;

TEST(gradients_leave_only_if_the_last_batch_would_not_fit_beside_them) {
  Parking parking;
  parking.ran(700, 100);
  CHECK(!parking.must_leave(300, Room{.calm_bytes = 1000}));
  CHECK(parking.must_leave(301, Room{.calm_bytes = 1000}));
  CHECK(!parking.must_leave(0, Room{.calm_bytes = 100}));
  CHECK(!parking.must_leave(kGiB, Room{}));
}

TEST(spill_is_no_room_to_return_to) {
  CHECK(Parking::may_return(300, 600, Room{.now_bytes = 1000}));
  CHECK(!Parking::may_return(300, 600, Room{.now_bytes = 1000, .spill_bytes = 200}));
}
