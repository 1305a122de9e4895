// Proves from a function's operators that its outputs do not depend on how far the batch is padded.
//
// A row of length L may be cut to any width W >= L. The proof interprets the operators abstractly
// and follows which elements are *stable*: the same for every such W. Sizes are known as W plus a
// constant, from traces at several widths. Weights, buffers and the real tokens may hold any
// values, so an output that is stable is the same function of the weights, with the same gradients.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "split/trace.h"

namespace vramgov {

// An operator's Python arguments. Those that only give the size of a new tensor are left out.
struct Literals {
  std::map<std::string, double> numbers;  // those that it computes with, by argument
  std::string others;                     // any text that changes when they do
};

// The function on one set of samples, at one width for each padded axis.
struct WidthTrace {
  Sizes widths;
  Trace trace;
  std::vector<Literals> literals;  // for each operator
};

// What is known about one of the batch's tensors, in every batch that the proof is used for.
struct LeafFacts {
  enum class Kind {
    kData,
    kPadded,     // its second dimension is `axis`, and holds `fill` past a row's length
    kMask,       // also holds only 0 and 1, and every row starts with the one that is not `fill`
    kSolidMask,  // also holds `fill` only past a row's length
    kLengths,    // holds each row's length along `axis`
  };
  Kind kind = Kind::kData;
  int axis = 0;
  double fill = 0;
};

struct TrimmingVerdict {
  std::string obstacle;  // what `culprit` does to prevent trimming; empty if it is proved
  int culprit = -1;      // an operator of the first trace, or -1
};

// Each axis must be the only one to change between some two of the traces, and widths are at least
// 4. The proof covers rows of length 1 and more, trimmed to widths of 2 and more.
TrimmingVerdict prove_trimming(const std::vector<WidthTrace>& traces,
                               const std::vector<LeafFacts>& leaves);

}  // namespace vramgov
