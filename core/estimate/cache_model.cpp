#include "estimate/cache_model.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "base/rounding.h"

namespace vramgov::estimate {
namespace {

constexpr Bytes kLeastBlock = 512;
constexpr Bytes kLargestSmallBlock = kMiB;

Bytes segment_bytes_for(Bytes bytes) {
  if (bytes <= kLargestSmallBlock) return 2 * kMiB;
  return bytes < 10 * kMiB ? 20 * kMiB : round_up(bytes, 2 * kMiB);
}

}  // namespace

// Half of an old segment and all of a new one are free. The old one can be used whole afterwards
// only if the next block goes to the new one.
CacheModel::Ties CacheModel::ties_of(Allocator& allocator) {
  constexpr Bytes kHalfBytes = 20 * kMiB;
  const auto take = [&](int halves) {
    const std::optional<Handle> block = allocator.allocate(halves * kHalfBytes, 0);
    if (!block) throw Error("the dry-run GPU has no memory left.");
    return *block;
  };
  allocator.start(kGiB);
  allocator.free(take(2));
  const std::array halves{take(1), take(1), take(1)};
  allocator.free(halves[0]);
  allocator.free(halves[2]);
  take(1);
  allocator.free(halves[1]);
  take(2);
  return allocator.finish().reserved_bytes == 3 * kHalfBytes ? Ties::kNewest : Ties::kOldest;
}

void CacheModel::start(Bytes room_bytes) {
  free_.clear();
  pieces_.clear();
  unused_pieces_.clear();
  segments_ = 0;
  room_bytes_ = room_bytes;
  now_ = peaks_ = {};
}

int CacheModel::add_piece(Piece piece) {
  if (unused_pieces_.empty()) {
    unused_pieces_.push_back(std::ssize(pieces_));
    pieces_.emplace_back();
  }
  piece.place.piece = unused_pieces_.back();
  unused_pieces_.pop_back();
  pieces_[piece.place.piece] = piece;
  return piece.place.piece;
}

std::optional<int> CacheModel::add_segment(int pool, Bytes bytes) {
  if (now_.reserved_bytes + bytes > room_bytes_) empty_cache();
  if (now_.reserved_bytes + bytes > room_bytes_) return std::nullopt;
  now_.reserved_bytes += bytes;
  peaks_.reserved_bytes = std::max(peaks_.reserved_bytes, now_.reserved_bytes);
  ++segments_;
  return add_piece({.place = {pool, bytes, ties_ == Ties::kOldest ? segments_ : -segments_, 0, 0}});
}

std::optional<Allocator::Handle> CacheModel::allocate(Bytes bytes, int stream) {
  bytes = round_up(std::max<Bytes>(bytes, 1), kLeastBlock);
  const bool is_small = bytes <= kLargestSmallBlock;
  const int pool = 2 * stream + (is_small ? 0 : 1);
  std::optional<int> taken;
  const auto best = free_.lower_bound({pool, bytes, std::numeric_limits<int>::min(), 0, 0});
  if (best != free_.end() && best->pool == pool) {
    taken = best->piece;
    free_.erase(best);
  } else if (taken = add_segment(pool, segment_bytes_for(bytes)); !taken) {
    return std::nullopt;
  }

  const Piece whole = pieces_[*taken];
  const Bytes rest_bytes = whole.place.bytes - bytes;
  if (is_small ? rest_bytes >= kLeastBlock : rest_bytes > kLargestSmallBlock) {
    const int rest =
        add_piece({.place = {pool, rest_bytes, whole.place.segment, whole.place.offset + bytes, 0},
                   .before = *taken,
                   .after = whole.after,
                   .is_free = true});
    if (whole.after != kNone) pieces_[whole.after].before = rest;
    pieces_[*taken].after = rest;
    pieces_[*taken].place.bytes = bytes;
    free_.insert(pieces_[rest].place);
  }
  pieces_[*taken].is_free = false;
  now_.allocated_bytes += pieces_[*taken].place.bytes;
  peaks_.allocated_bytes = std::max(peaks_.allocated_bytes, now_.allocated_bytes);
  return *taken;
}

void CacheModel::join(int first, int second) {
  pieces_[first].place.bytes += pieces_[second].place.bytes;
  pieces_[first].after = pieces_[second].after;
  if (pieces_[first].after != kNone) pieces_[pieces_[first].after].before = first;
  unused_pieces_.push_back(second);
}

void CacheModel::free(Handle handle) {
  int piece = static_cast<int>(handle);
  now_.allocated_bytes -= pieces_[piece].place.bytes;
  if (const int after = pieces_[piece].after; after != kNone && pieces_[after].is_free) {
    free_.erase(pieces_[after].place);
    join(piece, after);
  }
  if (const int before = pieces_[piece].before; before != kNone && pieces_[before].is_free) {
    free_.erase(pieces_[before].place);
    join(before, piece);
    piece = before;
  }
  pieces_[piece].is_free = true;
  free_.insert(pieces_[piece].place);
}

std::int64_t CacheModel::fingerprint() {
  std::uint64_t hash = now_.reserved_bytes;
  for (const Place& place : free_) {
    hash = (hash * 1'000'003 + place.bytes) * 1'000'003 + place.offset;
  }
  return static_cast<std::int64_t>(hash);
}

void CacheModel::empty_cache() {
  std::erase_if(free_, [&](const Place& place) {
    if (pieces_[place.piece].before != kNone || pieces_[place.piece].after != kNone) return false;
    now_.reserved_bytes -= place.bytes;
    unused_pieces_.push_back(place.piece);
    return true;
  });
}

}  // namespace vramgov::estimate
