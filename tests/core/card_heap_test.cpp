#include "memory/card_heap.h"

#include <atomic>
#include <vector>

#include "check.h"
#include "fake_card.h"
#include "stress.h"

using namespace vramgov;

namespace {

constexpr Bytes kContext = 100 * kMiB;

struct Rig {
  explicit Rig(bool host_pages = true) : card(kGiB, host_pages) { heap.report_to(tally); }

  std::optional<Taken> take(Bytes size_bytes, bool as_page = false) {
    return Taken::from(heap, card, size_bytes, as_page);
  }
  // As many as there is room for.
  std::vector<Taken> fill(Bytes size_bytes, bool as_page = false) {
    std::vector<Taken> all;
    while (const auto taken = take(size_bytes, as_page)) all.push_back(*taken);
    return all;
  }
  void give_back(const std::vector<Taken>& all) {
    for (const Taken& taken : all) taken.give_back(heap, card);
  }

  FakeCard card;
  Tally tally{};
  Bytes card_supply_bytes = kUnlimited;
  Surroundings around{.overhead_bytes = kContext};
  CardHeap heap{card, kGiB, [this] {
                  around.card_free_bytes = card_supply_bytes - heap.held_bytes();
                  return around;
                }};
};

}  // namespace

TEST(no_tier_exceeds_its_cap_in_a_million_operations_on_eight_threads) {
  constexpr Bytes kCap = 300 * kMiB;
  constexpr Bytes kSpill = 150 * kMiB;
  Rig rig;
  rig.heap.set_allowance({kCap + kContext, kSpill});
  std::atomic<int> refusals = 0;
  const auto take = [&](std::mt19937& random) {
    if (random() % 500 == 0) rig.heap.resize_reservation(random() % 100 * 2 * kMiB);
    const bool as_page = random() % 2 == 0;
    const Bytes grains = as_page ? (random() % 2 == 0 ? 1 : 10) : 1 + random() % 24;
    auto taken = rig.take(grains * kCardGrainBytes, as_page);
    refusals += taken ? 0 : 1;
    return taken;
  };
  check::stress(1'000'000, take, [&](const Taken& taken) { taken.give_back(rig.heap, rig.card); });
  CHECK(rig.tally.reservation.get() > 100 * kMiB && refusals > 1000);
  rig.heap.resize_reservation(0);
  const FakeCard::Books books = rig.card.books();
  CHECK(books.most_on_card_bytes == kCap && books.most_on_host_bytes == kSpill);
  CHECK(books.misuses == 0 && books.on_card_bytes == 0 && books.on_host_bytes == 0);
  CHECK(books.ranges == 1 && rig.heap.ledger().usage().reserved_bytes == 0);
}

TEST(a_page_is_held_until_it_is_both_unmapped_and_released) {
  Rig rig;
  const std::vector<Taken> pages{rig.take(20 * kMiB, true).value(),
                                 rig.take(2 * kMiB, true).value()};
  rig.card.unmap(pages[0].start, 20 * kMiB);
  rig.heap.note_unmapped(pages[0].start, 20 * kMiB);
  CHECK(rig.heap.held_bytes() == 22 * kMiB);
  CHECK(rig.heap.release(pages[0].page) && rig.heap.held_bytes() == 2 * kMiB);
  CHECK(rig.heap.release(pages[1].page) && rig.heap.held_bytes() == 2 * kMiB);
  rig.heap.note_unmapped(pages[1].start, 2 * kMiB);
  CHECK(rig.heap.held_bytes() == 0 && rig.heap.taken_bytes() == 22 * kMiB);
}

TEST(eight_threads_share_a_governors_limit) {
  Rig rig;
  rig.heap.ledger().set_limit(40 * kMiB);
  check::stress(
      40'000, [&](std::mt19937& random) { return rig.take((1 + random() % 7) * 2 * kMiB); },
      [&](const Taken& taken) { taken.give_back(rig.heap, rig.card); });
  const Usage usage = rig.heap.ledger().usage();
  CHECK(rig.card.books().most_on_card_bytes == 40 * kMiB);
  CHECK(usage.reserved_bytes == 0 && usage.releases > 0 && usage.refused_bytes > 0);
}

TEST(one_block_draws_on_the_reservation_the_card_and_the_host) {
  Rig rig;
  rig.heap.set_allowance({kContext + 400 * kMiB, 200 * kMiB});
  CHECK(rig.heap.resize_reservation(150 * kMiB) && !rig.take(602 * kMiB));
  const std::vector<Taken> all = rig.fill(600 * kMiB);
  CHECK(all.size() == 1 && rig.heap.is_spilled(all[0].start, 1));
  CHECK(rig.card.books().on_card_bytes == 400 * kMiB);
  CHECK(rig.tally.on_device.get() == kContext + 400 * kMiB &&
        rig.tally.spilled.get() == 200 * kMiB);
  rig.give_back(all);
  CHECK(rig.card.books().on_card_bytes == 150 * kMiB && rig.card.books().synchronisations == 1);
}

TEST(the_last_of_a_card_goes_to_tensors_last) {
  Rig rig;
  rig.card_supply_bytes = 400 * kMiB;
  rig.heap.set_allowance({kGiB, 200 * kMiB});
  std::vector<Taken> all = {rig.take(400 * kMiB).value_or(Taken{})};
  CHECK(rig.card.books().on_card_bytes == 400 * kMiB);
  rig.give_back(all);
  all = {rig.take(200 * kMiB).value_or(Taken{}), rig.take(200 * kMiB).value_or(Taken{})};
  CHECK(rig.card.books().on_card_bytes == 272 * kMiB);
  CHECK(rig.fill(2 * kMiB).size() == 100);
}

TEST(neither_a_driver_that_overcommits_nor_a_short_host_is_overdrawn) {
  Rig rig;
  rig.card_supply_bytes = 400 * kMiB;
  rig.around.overcommits = true;
  rig.heap.set_allowance({kGiB, 0});
  CHECK(rig.fill(100 * kMiB).size() == 4);
  rig.around.host_free_bytes = 50 * kMiB;
  rig.heap.set_allowance({kGiB, kGiB});
  CHECK(!rig.take(52 * kMiB) && rig.take(50 * kMiB));
}

TEST(without_host_pages_whole_blocks_are_pinned) {
  Rig rig(false);
  rig.heap.set_allowance({kContext + 100 * kMiB, 200 * kMiB});
  const std::vector<Taken> all = rig.fill(60 * kMiB);
  CHECK(all.size() == 4 && rig.card.books().on_host_bytes == 180 * kMiB);
  rig.give_back(all);
  CHECK(rig.card.books().on_host_bytes == 0 && rig.card.books().misuses == 0);
}

TEST(torch_gets_to_empty_its_cache_before_anything_spills) {
  Rig rig;
  rig.heap.set_allowance({kContext + 100 * kMiB, 200 * kMiB});
  const std::vector<Taken> cached = {rig.take(100 * kMiB).value_or(Taken{})};
  rig.heap.note_allocated(0);
  CHECK(!rig.heap.allocate(50 * kMiB, {}) && rig.heap.ledger().usage().refused_bytes == 0);
  rig.give_back(cached);
  CHECK(rig.take(50 * kMiB) && rig.card.books().most_on_host_bytes == 0);
}

TEST(a_reservation_serves_any_sizes_beside_a_neighbour_who_takes_all_else) {
  Rig rig;
  CHECK(!rig.heap.resize_reservation(2 * kGiB) && rig.card.books().on_card_bytes == 0);
  CHECK(rig.heap.resize_reservation(512 * kMiB));
  rig.card.become_crowded();
  for (const Bytes size_bytes : {2 * kMiB, 12 * kMiB, 64 * kMiB, 512 * kMiB}) {
    const std::vector<Taken> all = rig.fill(size_bytes);
    CHECK(std::ssize(all) == 512 * kMiB / size_bytes);
    rig.give_back(all);
    CHECK(rig.card.books().on_card_bytes == 512 * kMiB);
  }
}

TEST(holes_between_blocks_do_not_waste_a_reservation) {
  Rig rig;
  rig.heap.resize_reservation(400 * kMiB);
  rig.card.become_crowded();
  const std::vector<Taken> all = rig.fill(40 * kMiB);
  for (std::size_t i = 0; i < all.size(); i += 2) all[i].give_back(rig.heap, rig.card);
  CHECK(rig.take(200 * kMiB));
}

TEST(pages_are_cut_anew_when_a_size_runs_out) {
  Rig rig;
  rig.heap.set_allowance({kContext + 400 * kMiB});
  rig.heap.resize_reservation(400 * kMiB);
  for (const Bytes size_bytes : {2 * kMiB, 20 * kMiB, 40 * kMiB, 2 * kMiB}) {
    const std::vector<Taken> all = rig.fill(size_bytes, true);
    CHECK(std::ssize(all) == 400 * kMiB / size_bytes);
    rig.give_back(all);
  }
  CHECK(rig.heap.reservation_bytes() == 400 * kMiB);
  CHECK(rig.card.books().most_on_card_bytes == 400 * kMiB);
}

TEST(a_released_reservation_goes_back_as_its_blocks_do) {
  Rig rig;
  rig.heap.resize_reservation(400 * kMiB);
  const std::vector<Taken> all = {rig.take(100 * kMiB).value_or(Taken{})};
  rig.heap.resize_reservation(0);
  CHECK(rig.heap.reservation_bytes() == 0 && rig.card.books().on_card_bytes == 100 * kMiB);
  rig.give_back(all);
  CHECK(rig.card.books().on_card_bytes == 0);
}

TEST(a_parcel_that_is_not_accepted_stays_with_the_holder) {
  Rig rig;
  rig.heap.resize_reservation(400 * kMiB);
  const auto refuse = [&](const Parcel& parcel) { Rig().heap.take_over(parcel); };
  CHECK(check::throws<Error>([&] { rig.heap.hand_over(kUnlimited, refuse); }, "no such page"));
  CHECK(rig.heap.reservation_bytes() == 400 * kMiB);
  const auto accept = [&](const Parcel&) { CHECK(rig.card.books().on_card_bytes == 400 * kMiB); };
  CHECK(rig.heap.hand_over(101 * kMiB, accept) == 100 * kMiB);
  CHECK(rig.heap.reservation_bytes() == 300 * kMiB && rig.card.books().on_card_bytes == 300 * kMiB);
}
