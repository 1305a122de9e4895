// How ranks talk. Every message has one size, so whatever one rank says matches whatever another
// does, and ranks that have parted ways learn of it instead of waiting for each other.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace vramgov {

// From best to worst. The worst rank's is the meeting's. A rank that waits for memory says so at
// the opening, again and again, which holds the others there and keeps them from timing out.
enum class Standing : std::uint8_t { kFine, kSpoiled, kWaiting, kDoesNotFit, kFailed };

enum class Topic : std::uint8_t {
  kOpening,  // of a try; a rank that comes here has given up any earlier try
  // Within a try.
  kCounts,
  kGather,
  kUsed,
  kReduce,
  kVerdict,
  // Outside one.
  kSum,
  kCommit,  // after a step's last collective, and before its update
  kSetUp,
  kSave,
  kResume,
};

// What any rank may ask of all, since its clock, its signals and its disk are its own.
enum Wish : std::uint8_t { kWishSave = 1, kWishStop = 2, kWishReport = 4 };

struct RankMessage {
  Topic topic = Topic::kOpening;
  std::int64_t detail = 0;  // which must be the same on all ranks
  Standing standing = Standing::kFine;
  int wishes = 0;
};

enum class Turn : std::uint8_t {
  kGo,
  kRepeat,   // others wait for memory, or are still in a try, which they now give up
  kRestart,  // another rank has given up this try
  kAstray,   // the ranks are doing different things
  kDoesNotFit,
  kFailed,
};

struct RankDecision {
  Turn turn = Turn::kGo;
  int rank = 0;                   // that is the cause
  Topic topic = Topic::kOpening;  // that rank's
  bool is_spoiled = false;
  int wishes = 0;  // of all ranks together
};

// One rank says its word, each sends a row of `said` to each one's `table`, and all read the
// ruling. Not thread-safe.
class Consensus {
 public:
  static constexpr int kMostNumbers = 64;
  static constexpr int kMostFlags = 64 * kMostNumbers;

  explicit Consensus(int size);

  // These throw InvalidInput if there are too many.
  void say(const RankMessage& word, const std::vector<double>& numbers);
  void say_flags(const RankMessage& word, const std::vector<bool>& flags);

  std::span<std::int64_t> said() { return said_; }
  std::span<std::int64_t> table() { return table_; }

  RankDecision rule() const;
  // A row for each rank.
  std::vector<std::vector<double>> numbers(int count) const;
  // Those that any rank has set.
  std::vector<bool> flags(int count) const;

 private:
  std::span<std::int64_t> begin(const RankMessage& word, bool has_room);
  void copy_for_all();
  std::span<const std::int64_t> body_of(int rank) const;

  int size_;
  std::vector<std::int64_t> said_;
  std::vector<std::int64_t> table_;
};

}  // namespace vramgov
