// What is known about the operators of torch and of some libraries. One that is not listed, and
// that torch does not tag as pointwise, is assumed to mix the samples.
#pragma once

#include "split/trace.h"

namespace vramgov {

enum class Family {
  kUnknown,
  kFactory,      // takes only a shape from its inputs, and fills it with like values
  kLiteral,      // makes a tensor from numbers outside torch
  kElementwise,  // copies and joins too
  kAlongDims,    // mixes along the dimensions in its `dim` or `dims` option
  kSum,
  kMean,
  kTrailing,   // mixes along its last few dimensions
  kLeading,    // keeps only the first dimension apart
  kAttention,  // likewise, unless its sequences are packed
  kQuantized,  // works on each row of its first input, which may have a scale for each
  kMixing,     // of use on weights alone
  kMatmul,
  kLoss,         // has a `reduction` option
  kCountedLoss,  // likewise, and its mean is over the targets that count
  kBatchNorm,
  kRecurrent,
  kLookup,  // compares each element with a whole other tensor
  kEmbedding,
  kGather,
  kIndexSelect,
  kIndex,
  kMaskedSelect,
};

Family family_of(const Operator& op);

// Whether the operator does no more than its schema says: it is torch's own, or is listed.
bool is_transparent(const std::string& name);

// How many of its last dimensions an operator of Family::kTrailing mixes along.
int trailing_dims(const Operator& op);

// Whether the operator is linear in the inputs that `varies` marks, the others being constant.
bool is_linear(const Operator& op, const std::vector<bool>& varies);

// Whether it asks which of two numbers is larger.
bool is_ordering(const Operator& op);

// Whether the size of its result depends on values.
bool has_open_shape(const Operator& op);

// Whether its scalars may follow the number of samples because they only give a shape.
bool is_range(const Operator& op);

}  // namespace vramgov
