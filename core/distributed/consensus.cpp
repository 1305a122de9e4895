#include "distributed/consensus.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace vramgov {
namespace {

constexpr std::size_t kHead = 4;
constexpr std::size_t kRow = kHead + Consensus::kMostNumbers;

bool is_within_try(Topic topic) { return topic > Topic::kOpening && topic <= Topic::kVerdict; }

bool says_the_same(const RankMessage& left, const RankMessage& right) {
  return left.topic == right.topic && left.detail == right.detail;
}

RankMessage word_in(std::span<const std::int64_t> rows, int rank) {
  const std::span row = rows.subspan(rank * kRow, kHead);
  return {.topic = static_cast<Topic>(row[0]),
          .detail = row[1],
          .standing = static_cast<Standing>(row[2]),
          .wishes = static_cast<int>(row[3])};
}

}  // namespace

Consensus::Consensus(int size) : size_(size), said_(size * kRow), table_(size * kRow) {}

std::span<std::int64_t> Consensus::begin(const RankMessage& word, bool has_room) {
  if (!has_room) throw InvalidInput("That is too much for one message between ranks.");
  const std::span row = std::span(said_).first(kRow);
  std::ranges::fill(row, 0);
  row[0] = static_cast<std::int64_t>(word.topic);
  row[1] = word.detail;
  row[2] = static_cast<std::int64_t>(word.standing);
  row[3] = word.wishes;
  return row.subspan(kHead);
}

void Consensus::copy_for_all() {
  for (std::size_t at = kRow; at < said_.size(); ++at) said_[at] = said_[at - kRow];
}

void Consensus::say(const RankMessage& word, const std::vector<double>& numbers) {
  const std::span body = begin(word, numbers.size() <= kMostNumbers);
  std::ranges::transform(numbers, body.begin(), std::bit_cast<std::int64_t, double>);
  copy_for_all();
}

void Consensus::say_flags(const RankMessage& word, const std::vector<bool>& flags) {
  const std::span body = begin(word, flags.size() <= kMostFlags);
  for (std::size_t at = 0; at < flags.size(); ++at) {
    if (flags[at]) body[at / 64] |= std::bit_cast<std::int64_t>(std::uint64_t{1} << at % 64);
  }
  copy_for_all();
}

std::span<const std::int64_t> Consensus::body_of(int rank) const {
  return std::span(table_).subspan(rank * kRow + kHead, kMostNumbers);
}

RankDecision Consensus::rule() const {
  std::vector<RankMessage> words;
  RankDecision ruling;
  for (int rank = 0; rank < size_; ++rank) {
    ruling.wishes |= words.emplace_back(word_in(table_, rank)).wishes;
  }
  const auto because_of = [&](auto word, Turn turn) {
    ruling.turn = turn;
    ruling.rank = static_cast<int>(word - words.begin());
    ruling.topic = word->topic;
    return ruling;
  };

  const auto worst = std::ranges::max_element(words, {}, &RankMessage::standing);
  if (worst->standing == Standing::kFailed) return because_of(worst, Turn::kFailed);
  if (worst->standing == Standing::kDoesNotFit) return because_of(worst, Turn::kDoesNotFit);
  ruling.is_spoiled = worst->standing == Standing::kSpoiled;

  const RankMessage own = word_in(said_, 0);
  const auto other =
      std::ranges::find_if(words, [&](const RankMessage& one) { return !says_the_same(one, own); });
  if (other == words.end()) {
    return worst->standing == Standing::kWaiting ? because_of(worst, Turn::kRepeat) : ruling;
  }
  const auto opener = std::ranges::find(words, Topic::kOpening, &RankMessage::topic);
  const auto can_follow = [&](const RankMessage& one) {
    return is_within_try(one.topic) || says_the_same(one, *opener);
  };
  if (opener == words.end() || !std::ranges::all_of(words, can_follow)) {
    return because_of(other, Turn::kAstray);
  }
  return because_of(opener, own.topic == Topic::kOpening ? Turn::kRepeat : Turn::kRestart);
}

std::vector<std::vector<double>> Consensus::numbers(int count) const {
  std::vector<std::vector<double>> rows(size_);
  for (int rank = 0; rank < size_; ++rank) {
    for (const std::int64_t bits : body_of(rank).first(std::min(count, kMostNumbers))) {
      rows[rank].push_back(std::bit_cast<double>(bits));
    }
  }
  return rows;
}

std::vector<bool> Consensus::flags(int count) const {
  std::vector<bool> any(std::min(count, kMostFlags));
  for (int rank = 0; rank < size_; ++rank) {
    const std::span body = body_of(rank);
    for (std::size_t at = 0; at < any.size(); ++at) {
      if ((std::bit_cast<std::uint64_t>(body[at / 64]) >> at % 64 & 1U) != 0) any[at] = true;
    }
  }
  return any;
}

}  // namespace vramgov
