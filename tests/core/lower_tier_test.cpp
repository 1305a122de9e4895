#include "savings/lower_tier.h"

#include <algorithm>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "base/error.h"
#include "check.h"
#include "os/spill_file.h"

using namespace vramgov;
using namespace vramgov::transfer;

namespace {

struct Host {
  Bytes total_bytes = kGiB;
  Bytes mapped_bytes = 0;
  int mappings = 0;  // ever made
};

class FakeBacking final : public Backing {
 public:
  explicit FakeBacking(Host& host) : host_(host) {}

  Bytes available_bytes(Bytes own_bytes) override {
    return host_.total_bytes - host_.mapped_bytes + own_bytes;
  }
  std::byte* map(Bytes size_bytes, int /*gpu*/) override {
    host_.mapped_bytes += size_bytes;
    ++host_.mappings;
    return map_blank(size_bytes);
  }
  void unmap(std::byte* start, Bytes size_bytes) noexcept override {
    host_.mapped_bytes -= size_bytes;
    vramgov::unmap(start, size_bytes);
  }

 private:
  Host& host_;
};

class FakePinning final : public Pinning {
 public:
  FakePinning(Bytes& pinned_bytes, Bytes limit_bytes)
      : pinned_bytes_(pinned_bytes), limit_bytes_(limit_bytes) {}

  bool pin(int /*gpu*/, std::byte* start, Bytes size_bytes) noexcept override {
    if (pinned_bytes_ + size_bytes > limit_bytes_) return false;
    pinned_bytes_ += sizes_[start] = size_bytes;
    return true;
  }
  void unpin(int /*gpu*/, std::byte* start) noexcept override {
    pinned_bytes_ -= sizes_.extract(start).mapped();
  }

 private:
  Bytes& pinned_bytes_;
  Bytes limit_bytes_;
  std::map<std::byte*, Bytes> sizes_;
};

void run_step(LowerTier& tier, const std::vector<Bytes>& sizes_bytes) {
  std::vector<std::byte*> buffers;
  buffers.reserve(sizes_bytes.size());
  for (const Bytes size_bytes : sizes_bytes) buffers.push_back(tier.take({size_bytes}, 0));
  for (std::byte* buffer : buffers) tier.give(buffer);
  tier.end_step();
}

}  // namespace

TEST(random_buffers_never_overlap_nor_exceed_the_budget_and_all_comes_back) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    Host host;
    LowerTier tier(std::make_unique<FakeBacking>(host), 1);
    const Bytes budget_bytes = (4 + random() % 60) * kMiB;
    const int ticket = tier.open({budget_bytes, ""});
    std::map<std::byte*, Bytes> live;
    for (int move = 0; move < 1000; ++move) {
      const Bytes size_bytes = 1 + random() % (random() % 4 == 0 ? 3 * kMiB : 100 * kKiB);
      const BufferRequest request{size_bytes, static_cast<int>(random() % 2), random() % 8 == 0};
      if (!live.empty() && random() % 5 < 2) {
        tier.give(live.extract(std::next(live.begin(), random() % live.size())).key());
      } else if (std::byte* start = tier.take(request, 0)) {
        const auto next = live.upper_bound(start);
        CHECK(next == live.end() || start + size_bytes <= next->first);
        CHECK(next == live.begin() || std::prev(next)->first + std::prev(next)->second <= start);
        CHECK(tier.contains(start) && tier.contains(start + size_bytes - 1));
        start[0] = start[size_bytes - 1] = std::byte{1};
        live[start] = size_bytes;
      }
      if (move % 20 == 0) tier.end_step();
      CHECK(host.mapped_bytes <= budget_bytes && tier.usage().pageable_bytes == host.mapped_bytes);
    }
    tier.close(ticket);
    for (const auto& [start, size_bytes] : live) tier.give(start);
    CHECK(host.mapped_bytes == 0 && tier.usage().stored_bytes == 0);
  }
}

TEST(growing_batches_leave_no_waste_and_shorter_ones_need_no_new_memory) {
  Host host;
  LowerTier tier(std::make_unique<FakeBacking>(host), 1);
  tier.open({});
  const auto sizes = [](Bytes tokens) {
    std::vector<Bytes> bytes;
    for (int block = 0; block < 12; ++block) {
      bytes.insert(bytes.end(), {tokens * 3072, tokens * 9216, tokens * 12288, tokens * 3072});
    }
    return bytes;
  };
  for (const Bytes tokens : {100, 130, 131, 260, 400, 512, 512}) run_step(tier, sizes(tokens));
  CHECK(host.mapped_bytes < 1.05 * 12 * 512 * 27648);
  const int mappings = host.mappings;
  for (const Bytes tokens : {512, 300, 77, 511, 512}) run_step(tier, sizes(tokens));
  CHECK(host.mappings == mappings);
  for (int step = 0; step < 20; ++step) run_step(tier, {});
  CHECK(host.mapped_bytes == 0);
}

TEST(a_lasting_buffer_does_not_hold_on_to_a_large_slab) {
  Host host;
  LowerTier tier(std::make_unique<FakeBacking>(host), 1);
  tier.open({});
  run_step(tier, {64 * kMiB});
  CHECK(tier.take({kMiB, -1, true}, 0) != nullptr);
  tier.release_idle();
  CHECK(host.mapped_bytes == kMiB);
}

TEST(a_small_buffer_leaves_a_large_slab_alone_if_that_room_must_be_spared) {
  Host host;
  LowerTier tier(std::make_unique<FakeBacking>(host), 1);
  tier.open({70 * kMiB, ""});
  run_step(tier, {64 * kMiB});
  CHECK(tier.room_bytes(0) == 70 * kMiB && tier.take({4 * kMiB}, 64 * kMiB) != nullptr);
  CHECK(tier.take({4 * kMiB}, 64 * kMiB) == nullptr && tier.take({64 * kMiB}, 0) != nullptr);
}

TEST(the_smallest_budget_holds_and_none_exceeds_what_the_host_has) {
  Host host;
  LowerTier tier(std::make_unique<FakeBacking>(host), 0.75);
  tier.open({});
  CHECK(tier.room_bytes(0) == 768 * kMiB && tier.room_bytes(kGiB) == 1536 * kMiB);
  tier.open({4 * kGiB, ""});
  CHECK(tier.room_bytes(0) == kGiB);
  const int small = tier.open({10 * kMiB, ""});
  CHECK(tier.take({11 * kMiB}, 0) == nullptr && tier.room_bytes(0) == 10 * kMiB);
  CHECK(tier.take({6 * kMiB}, 5 * kMiB) == nullptr && tier.take({6 * kMiB}, 4 * kMiB) != nullptr);
  CHECK(tier.describe(0).starts_with("The host budget is 10.00 MiB. To offload more, raise"));
  tier.close(small);
  host.total_bytes = 20 * kMiB;  // a neighbour has come
  CHECK(tier.take({15 * kMiB}, 0) == nullptr && tier.take({14 * kMiB}, 0) != nullptr);
}

TEST(a_named_folder_takes_what_goes_beyond_the_budget) {
  Host host;
  LowerTier tier(std::make_unique<FakeBacking>(host), 1);
  CHECK(check::throws<InvalidInput>([&] { tier.open({kMiB, "/no/such"}); }, "is not a folder"));
  tier.open({kMiB, SpillFile::choose_folder("", 8 * kMiB)});
  CHECK(tier.take({kMiB}, 0) != nullptr && tier.usage().file_bytes == 0);
  std::byte* start = tier.take({2 * kMiB}, 0);
  start[2 * kMiB - 1] = std::byte{7};
  CHECK(tier.usage().file_bytes == 2 * kMiB && host.mapped_bytes == kMiB && tier.contains(start));
}

TEST(a_refusal_to_pin_leaves_some_for_others_and_loses_no_bytes) {
  for (const int buffers : {16, 40}) {  // the first fill the limit exactly
    Bytes pinned_bytes = 0;
    auto pinning = std::make_unique<FakePinning>(pinned_bytes, kMiB);
    LowerTier tier(std::make_unique<RamBacking>(std::move(pinning)), 1);
    const int ticket = tier.open({});
    std::vector<std::byte*> starts;
    for (int index = 0; index < buffers; ++index) {
      *starts.emplace_back(tier.take({64 * kKiB, 0, true}, 0)) = static_cast<std::byte>(index);
    }
    tier.end_step();
    CHECK(pinned_bytes == 768 * kKiB && tier.usage().pinned_bytes == pinned_bytes);
    CHECK(tier.usage().pageable_bytes == 64 * kKiB * buffers - pinned_bytes);
    for (int index = 0; index < buffers; ++index) {
      CHECK(*starts[index] == static_cast<std::byte>(index));
      tier.give(starts[index]);
    }
    tier.close(ticket);
    CHECK(pinned_bytes == 0);
  }
}

TEST(threads_share_it) {
  Host host;
  LowerTier tier(std::make_unique<FakeBacking>(host), 1);
  const int ticket = tier.open({});
  const auto work = [&] {
    for (Bytes step = 1; step < 100; ++step) run_step(tier, {step * 1000, 70'000});
  };
  std::thread other(work);
  work();
  other.join();
  tier.close(ticket);
  CHECK(host.mapped_bytes == 0);
}
