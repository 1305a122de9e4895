#pragma once

#include <set>
#include <string>

#include "split/layout.h"

namespace vramgov {

// What the contents of one storage depend on.
struct Value {
  enum class Kind {
    kShared,    // not on the samples, or only through counts over the whole batch
    kAlike,     // grows with the batch, but its elements are equal or identically distributed
    kIndices,   // 0, 1, 2, ... up to a size that grows with the batch
    kRows,      // each element on one row of `space`
    kEstimate,  // linearly on sums over the samples
    kCoupled,   // on the samples in some other way
  };

  Kind kind = Kind::kShared;
  bool external = true;      // whether it existed before the function ran
  std::uint64_t number = 0;  // equal for values that were computed alike

  RowSpace space;              // kRows
  std::int64_t row_bytes = 0;  // kRows

  bool learned = false;  // whether it depends on a trained parameter
  bool random = false;
  bool threshold = false;  // whether it tells if a learned value passed a threshold
  std::set<int> sites;     // the reductions and corrections that it depends on
  int count_depth = 0;

  // kEstimate: the sums in it, if all can be counted beforehand. kCoupled: counts that may cure it.
  std::set<int> countable;
  int culprit = -1;  // kCoupled
  std::string obstacle;
};

}  // namespace vramgov
