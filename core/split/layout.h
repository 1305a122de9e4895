// Where the samples lie in a tensor.
//
// Every function is traced on two numbers of samples. A dimension whose size differs between the
// traces "grows": it is the only kind that can hold samples.
#pragma once

#include <optional>

#include "split/trace.h"

namespace vramgov {

// What a growing dimension counts: the samples (key 0), or the rows that a mask picked from them.
struct RowSpace {
  std::uint64_t key = 0;
  std::int64_t rows = 0;        // in the larger trace
  std::int64_t small_rows = 0;  // in the smaller one

  // Whether a dimension of these sizes holds every row equally often.
  bool spans(std::int64_t size, std::int64_t small_size) const {
    return rows > 0 && size > 0 && size % rows == 0 && size * small_rows == small_size * rows;
  }
};

// Index i of `axis` belongs to row (i / inner) % space.rows.
struct Placement {
  int axis = 0;
  std::int64_t inner = 0;  // 0: all indices are alike, so any assignment is right
  RowSpace space;
};

std::vector<int> growing_axes(const TensorView& view, const TensorView& small);

// Given that the byte at offset b of the view's storage belongs to row (b / row_bytes) % rows,
// returns `inner` for `axis`, or nothing if the view's other indices can change the row.
std::optional<std::int64_t> inner_of(const TensorView& view, int axis, std::int64_t row_bytes,
                                     std::int64_t rows);

}  // namespace vramgov
