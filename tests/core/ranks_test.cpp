#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

#include "base/error.h"
#include "check.h"
#include "distributed/agreement.h"
#include "distributed/buckets.h"
#include "distributed/consensus.h"
#include "step/packing.h"

using namespace vramgov;

namespace {

int between(std::mt19937& random, int low, int high) {
  return std::uniform_int_distribution(low, high)(random);
}

template <class Say>
std::vector<Consensus> meet(int size, const Say& say) {
  std::vector<Consensus> all;
  for (int rank = 0; rank < size; ++rank) say(all.emplace_back(size), rank);
  const std::size_t row = all[0].table().size() / size;
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      std::ranges::copy(all[from].said().subspan(to * row, row), &all[to].table()[from * row]);
    }
  }
  return all;
}

}  // namespace

TEST(ranks_go_on_together_or_start_over_together_or_all_stop) {
  std::vector<int> seen(6);
  for (unsigned seed = 0; seed < 5000; ++seed) {
    std::mt19937 random(seed);
    const auto any_word = [&] {
      const int standing = between(random, 0, 9) == 0 ? between(random, 1, 4) : 0;
      const bool waits = static_cast<Standing>(standing) == Standing::kWaiting;
      const int topic = waits || between(random, 0, 2) == 0 ? 0 : between(random, 0, 9);
      return RankMessage{static_cast<Topic>(topic), between(random, 0, 1),
                         static_cast<Standing>(standing), between(random, 0, 7)};
    };
    std::vector<RankMessage> words(between(random, 1, 5), any_word());
    for (RankMessage& one : words) one = between(random, 0, 2) == 0 ? any_word() : one;
    const auto all = meet(static_cast<int>(words.size()),
                          [&](Consensus& one, int rank) { one.say(words[rank], {}); });

    const bool all_agree = std::ranges::all_of(words, [&](const RankMessage& one) {
      return one.topic == words[0].topic && one.detail == words[0].detail &&
             one.standing <= Standing::kSpoiled;
    });
    const auto outcome = [](Turn turn) { return turn == Turn::kRepeat ? Turn::kRestart : turn; };
    for (std::size_t rank = 0; rank < words.size(); ++rank) {
      const RankDecision ruling = all[rank].rule();
      ++seen[static_cast<int>(ruling.turn)];
      CHECK(outcome(ruling.turn) == outcome(all[0].rule().turn));
      CHECK((ruling.turn == Turn::kGo) == all_agree);
      CHECK(ruling.turn != Turn::kRepeat || words[rank].topic == Topic::kOpening);
      CHECK(ruling.turn != Turn::kRestart || words[rank].topic <= Topic::kVerdict);
      CHECK((ruling.wishes & words[rank].wishes) == words[rank].wishes);
      CHECK(ruling.wishes == all[0].rule().wishes);
    }
  }
  CHECK(std::ranges::min(seen) > 0);
}

TEST(numbers_and_flags_arrive_exactly) {
  const std::vector<double> odd{-0.0, 1e-320, -1e300, 0.1};
  auto all = meet(3, [&](Consensus& one, int rank) { one.say({}, {odd[rank], odd[rank + 1]}); });
  CHECK(all[2].numbers(3)[1] == std::vector{1e-320, -1e300, 0.0});

  const std::vector<int> places{0, 63, Consensus::kMostFlags - 1};
  all = meet(3, [&](Consensus& one, int rank) {
    std::vector<bool> flags(Consensus::kMostFlags);
    flags[places[rank]] = flags[64] = true;
    one.say_flags({}, flags);
  });
  const std::vector<bool> any = all[1].flags(Consensus::kMostFlags);
  CHECK(std::ranges::count(any, true) == 4 && any[0] && any[63] && any[64] && any.back());
  CHECK(check::throws<InvalidInput>([&] { all[0].say({}, std::vector<double>(65)); }, "too much"));
}

TEST(counts_are_summed_unless_a_rank_dissents) {
  Agreement agreement = agree({{3, 7, 0, {1, 2}}, {4, 7, 0, {10, 20}}});
  CHECK(agreement.samples == 7 && agreement.dissenter < 0 && !agreement.is_doubtful);
  CHECK(agreement.totals == std::vector<double>{11, 22});
  agreement = agree({{3, 7, 1, {}}, {4, 0, 0, {}}});
  CHECK(agreement.dissenter == 1 && agreement.passes == 0 && !agreement.is_doubtful);
  agreement = agree({{3, 7, 0, {}}, {4, 8, 0, {}}});
  CHECK(agreement.dissenter == 1 && agreement.is_doubtful);
}

TEST(every_row_is_sent_once_and_only_when_its_bucket_is_complete) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    std::vector<GradientForm> forms(between(random, 1, 30));
    for (GradientForm& one : forms) {
      one = {between(random, 0, 1), Bytes{4} * between(random, 0, 40), between(random, 1, 9)};
    }
    Buckets buckets(forms, 128);
    std::vector<int> order(forms.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    std::vector<bool> has_arrived(forms.size());
    std::vector<std::int64_t> rows_sent(forms.size());

    buckets.begin_round(true);
    buckets.before_backward(true);
    for (const int gradient : order) {
      has_arrived[gradient] = true;
      if (!buckets.arrived(gradient)) continue;
      for (int index = 0; (index = buckets.take(false)) >= 0;) {
        const Bucket& bucket = buckets.all()[index];
        Bytes end_bytes = 0;
        for (const BucketPart& part : bucket.parts) {
          const GradientForm& form = forms[part.gradient];
          CHECK(has_arrived[part.gradient] && part.offset_bytes == end_bytes);
          CHECK(form.type == forms[bucket.parts[0].gradient].type);
          CHECK(part.begin_row == std::exchange(rows_sent[part.gradient], part.end_row));
          end_bytes += (part.end_row - part.begin_row) * form.row_bytes;
        }
        CHECK(end_bytes == bucket.size_bytes && end_bytes <= 160);
      }
    }
    CHECK(!buckets.is_spoiled && buckets.take(true) < 0);
    for (std::size_t at = 0; at < forms.size(); ++at) {
      CHECK(rows_sent[at] == (forms[at].row_bytes == 0 ? 0 : forms[at].rows));
    }
  }
}

TEST(sending_early_stops_once_it_keeps_spoiling_steps) {
  Buckets buckets({{0, 4, 1}}, 128);
  for (int step = 0; step < 5; ++step) {
    buckets.begin_round(true);
    buckets.before_backward(true);
    buckets.arrived(0);
    CHECK((buckets.take(false) == 0) == (step < 3));
    buckets.arrived(0);
    CHECK(buckets.is_spoiled == (step < 3));
    buckets.end_round(buckets.is_spoiled);
  }
}

TEST(a_spread_plan_has_the_same_samples_in_no_larger_pieces) {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    Work work;
    work.samples = between(random, 1, 60);
    work.fewest_samples = between(random, 1, 2);
    work.parameters = 100'000'000;
    work.elements_per_sample = 200;
    if (seed % 2 == 0) {
      work.axes.push_back({200, 1, {}});
      for (int i = 0; i < work.samples; ++i)
        work.axes[0].lengths.push_back(between(random, 1, 200));
    }
    const int most = between(random, 400, 8000);
    const Plan plan = pack(work, {}, [&](const Shape& shape) { return shape.elements() <= most; });
    const int count = between(random, 1, 70);
    const Plan finer = spread(plan, work, {}, count);

    CHECK(finer.order == plan.order && finer.pieces.size() >= plan.pieces.size());
    if (work.fewest_samples == 1) {
      const auto wanted = std::max<std::size_t>(std::min(count, work.samples), plan.pieces.size());
      CHECK(finer.pieces.size() == wanted);
    }
    int end = 0;
    for (const Piece& piece : finer.pieces) {
      CHECK(std::exchange(end, piece.end) == piece.begin);
      CHECK(piece.end - piece.begin >= smallest_piece(work, {}) ||
            finer.pieces.size() == plan.pieces.size());
      CHECK(std::ranges::any_of(plan.pieces, [&](const Piece& one) {
        return piece.end - piece.begin <= one.end - one.begin && piece.widths == one.widths;
      }));
      for (int at = piece.begin; at < piece.end && !piece.widths.empty(); ++at) {
        CHECK(work.axes[0].lengths[finer.order[at]] <= piece.widths[0]);
      }
    }
    CHECK(end == work.samples);
  }
}
