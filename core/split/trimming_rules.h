// What each operator does to the facts of the proof of trimming.
#pragma once

#include <string_view>

#include "split/trimming.h"
#include "split/trimming_storage.h"

namespace vramgov::trimming {

// One call, with its tensors in all of the traces.
struct AbstractCall {
  const Operator& op;
  const Literals& literals;
  const Dimensions& dimensions;
  std::vector<AbstractTensor> inputs;  // as op.inputs
  std::vector<Strided> outputs;

  // `names` are separated by spaces.
  bool is(std::string_view names) const;
  const AbstractTensor* find(std::string_view argument) const;
  // A tensor or a Python number. Throws NoRule if the call has neither.
  AbstractTensor operand(std::string_view argument) const;
  double number(const std::string& argument, double otherwise) const;
  const Shape& shape() const { return outputs.at(0).shape; }
};

// The call's first outputs; any others depend on the width.
std::vector<AbstractTensor> apply_rule(const AbstractCall& call);

// What holds for anything that the call computes, whatever it does.
Fact function_of_inputs(const AbstractCall& call);

// trimming_pointwise.cpp
AbstractTensor pointwise(const AbstractCall& call);
// The tensor once it is stored in this type.
AbstractTensor rounded(const Strided& type, const AbstractTensor& tensor);
AbstractTensor add_tensors(const AbstractTensor& left, const AbstractTensor& right);
AbstractTensor where(const AbstractTensor& condition, const AbstractTensor& if_true,
                     const AbstractTensor& if_false);
// Whether the last index, less the one before it, is below `limit`.
AbstractTensor below_diagonal(const Shape& shape, double limit, const Dimensions& dimensions);

// trimming_reductions.cpp. The reduced dimensions stay, with size 1.
AbstractTensor sum_over(AbstractTensor tensor, const std::vector<int>& dims);
AbstractTensor matmul(const AbstractTensor& left, const AbstractTensor& right);
AbstractTensor softmax(AbstractTensor tensor, int dim, bool logarithm);
// Any function of all the elements along `dims`, none of which may hold a position.
AbstractTensor mix_along(AbstractTensor tensor, const std::vector<int>& dims);
// The operators with a `dim` option.
std::vector<AbstractTensor> along_dims(const AbstractCall& call);
AbstractTensor attention(const AbstractCall& call);
std::vector<AbstractTensor> nll_loss(const AbstractCall& call);

// trimming_indexing.cpp
AbstractTensor concatenate(std::vector<AbstractTensor> parts, int dim);
AbstractTensor constant_pad(const AbstractCall& call);
// embedding, gather, index_select, index and masked_select.
AbstractTensor look_up(const AbstractCall& call);

}  // namespace vramgov::trimming
