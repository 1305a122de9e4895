#include "split/rules.h"

#include <algorithm>
#include <string_view>

#include "split/operators.h"

namespace vramgov {
namespace {

using Operands = std::span<const Operand>;

int rank(const Operand& operand) { return operand.argument->tensor.rank(); }
bool is(const Operand& operand, std::string_view name) { return operand.argument->name == name; }
int axis(const Operand& operand) { return operand.rows ? operand.rows->axis : -1; }

template <class Test>
bool all_rows(Operands operands, const Test& test) {
  return std::ranges::all_of(operands, [&](const Operand& one) { return !one.rows || test(one); });
}

Effect apart_if(bool holds) { return holds ? Effect::kKeepsApart : Effect::kMixes; }

// No dimensions listed means all of them.
bool acts_on_rows(const Operator& op, const Operand& operand) {
  auto dims = op.options.find("dim");
  if (dims == op.options.end()) dims = op.options.find("dims");
  if (dims == op.options.end() || dims->second.empty()) return true;
  return std::ranges::any_of(dims->second, [&](std::int64_t dim) {
    return (dim + rank(operand)) % rank(operand) == axis(operand);
  });
}

Effect matmul(const Operator& op, Operands operands) {
  if (operands.size() < 2) return Effect::kMixes;
  const Operand& left = operands[operands.size() - 2];
  const Operand& right = operands.back();
  const bool left_contracts = left.rows && axis(left) == rank(left) - 1;
  const bool right_contracts = right.rows && axis(right) == std::max(rank(right) - 2, 0);
  if (left_contracts && right_contracts && op.inputs.size() == 2) return Effect::kSums;
  return apart_if(!left_contracts && !right_contracts);
}

// The inputs are [batch, position, head, feature], and any others begin with the batch too.
Effect attention(Operands operands) {
  const bool looks_up_rows = std::ranges::any_of(operands, [](const Operand& one) {
    const std::string& name = one.argument->name;
    return name.starts_with("cu_seq") || name.starts_with("cum_seq") || is(one, "page_table") ||
           is(one, "kv_batch_idx");
  });
  return apart_if(!looks_up_rows && rank(operands.front()) == 4 &&
                  all_rows(operands, [](const Operand& one) { return axis(one) == 0; }));
}

// LLM.int8 keeps a column in 16 bits if any row exceeds its threshold there.
Effect quantized(const Operator& op, Operands operands) {
  const Operand& input = operands.front();
  const auto is_scale = [](const Operand& one) {
    return is(one, "row_stats") || is(one, "stats") || is(one, "scale_a");
  };
  const bool quantizes = op.name.ends_with("_quant");
  if (quantizes && std::ranges::any_of(op.scalars, [](double number) { return number != 0; })) {
    return Effect::kMixes;
  }
  // Scales are a flat list.
  if (rank(input) != 2 && (quantizes || std::ranges::any_of(operands, is_scale))) {
    return Effect::kMixes;
  }
  return apart_if(input.rows && axis(input) < rank(input) - 1 &&
                  all_rows(operands.subspan(1),
                           [&](const Operand& one) { return is_scale(one) && axis(one) == 0; }));
}

Effect loss(const Operator& op, Operands operands, Family family) {
  const bool has_classes = family == Family::kCountedLoss || op.name.starts_with("multi");
  if (has_classes && (rank(operands.front()) < 2 || !all_rows(operands, [](const Operand& one) {
                        return axis(one) == 0 && !is(one, "weight");
                      }))) {
    return Effect::kMixes;
  }
  const int from_end = rank(operands.front()) - axis(operands.front());
  if (!has_classes && operands.front().rows &&
      !all_rows(operands, [&](const Operand& one) { return rank(one) - axis(one) == from_end; })) {
    return Effect::kMixes;
  }
  switch (op.option("reduction", 1)) {
    case 0:
      return Effect::kKeepsApart;
    case 1:
      return family == Family::kCountedLoss ? Effect::kAveragesTargets : Effect::kAverages;
    default:
      return Effect::kSums;
  }
}

// In training it keeps only the channels apart, which is where instance norm puts the samples.
Effect batch_norm(const Operator& op, Operands operands) {
  const bool training = op.option("training", op.name.ends_with("with_update") ? 1 : 0) != 0;
  if (training) return apart_if(axis(operands.front()) == 1);
  return apart_if(axis(operands.front()) != 1 &&
                  all_rows(operands.subspan(1), [](const Operand&) { return false; }));
}

Effect recurrent(const Operator& op, Operands operands) {
  const bool cudnn = op.name == "_cudnn_rnn";
  const int input_axis = cudnn && op.option("batch_first", 0) != 0 ? 0 : 1;
  return apart_if(op.options.contains("batch_sizes") && op.options.at("batch_sizes").empty() &&
                  all_rows(operands, [&](const Operand& one) {
                    if (one.argument->name.starts_with("weight")) return false;
                    return axis(one) == (is(one, "input") ? input_axis : rank(one) - 2);
                  }));
}

Effect gather(const Operator& op, Operands operands) {
  if (operands.size() < 2 || !operands[1].rows) return Effect::kMixes;
  const Operand& index = operands[1];
  if (!operands.front().rows) return apart_if(op.name == "gather" && acts_on_rows(op, index));
  return apart_if(!acts_on_rows(op, index) &&
                  all_rows(operands, [&](const Operand& one) { return axis(one) == axis(index); }));
}

Effect index_select(const Operator& op, Operands operands) {
  if (operands.size() < 2) return Effect::kMixes;
  const Operand& self = operands.front();
  const Operand& index = operands[1];
  if (!self.rows) return apart_if(op.name == "index_select" && !index.counts_up);
  if (index.rows) return apart_if(index.counts_up && acts_on_rows(op, self));
  return apart_if(all_rows(operands, [&](const Operand& one) { return !acts_on_rows(op, one); }));
}

Effect index(const Operator& op, Operands operands) {
  const Operand& self = operands.front();
  const bool writes = op.name.find("put") != std::string::npos;
  if (const Operand* mask = find_mask(op, operands)) {
    const auto indices = std::ranges::count_if(
        op.inputs, [](const Argument& input) { return input.name == "indices"; });
    if (indices != 1 || axis(self) != mask->argument->position + axis(*mask)) return Effect::kMixes;
    return writes ? Effect::kKeepsApart : Effect::kSelects;
  }

  // Indices that vary by sample may only reach their own sample, so its index must count up.
  bool own_rows = false;
  bool varying = false;
  int skipped = 0;  // a mask indexes several dimensions
  for (const Operand& index : operands) {
    if (!is(index, "indices")) continue;
    const bool is_mask = index.argument->tensor.number == Number::kBool;
    const int first = index.argument->position + skipped;
    const int last = first + (is_mask ? rank(index) - 1 : 0);
    skipped += last - first;
    const bool on_rows = first <= axis(self) && axis(self) <= last;
    if (on_rows != index.counts_up) return Effect::kMixes;
    if (on_rows && index.argument->tensor.elements() != self.argument->tensor.sizes[first]) {
      return Effect::kMixes;
    }
    own_rows = own_rows || on_rows;
    varying = varying || index.rows.has_value();
  }
  if (!self.rows) return apart_if(!writes);
  // Where a write's values land depends on how the indices broadcast, so they must come first.
  if (writes && operands.back().rows && is(operands.back(), "values")) {
    return apart_if(axis(self) == 0 && axis(operands.back()) == 0 && (own_rows || !varying));
  }
  return apart_if(own_rows || !varying);
}

}  // namespace

const Operand* find_mask(const Operator& op, Operands operands) {
  const Family family = family_of(op);
  if (family != Family::kIndex && family != Family::kMaskedSelect) return nullptr;
  const auto found = std::ranges::find_if(operands, [](const Operand& one) {
    return one.rows && (is(one, "indices") || is(one, "mask")) &&
           one.argument->tensor.number == Number::kBool;
  });
  return found == operands.end() ? nullptr : &*found;
}

Effect effect_of(const Operator& op, Operands operands) {
  const Family family = family_of(op);
  const Operand& first = operands.front();
  if (family != Family::kIndex && family != Family::kIndexSelect &&
      std::ranges::any_of(operands, &Operand::counts_up)) {
    return Effect::kMixes;
  }
  switch (family) {
    case Family::kElementwise:
      return Effect::kKeepsApart;
    case Family::kAlongDims:
      return apart_if(
          all_rows(operands, [&](const Operand& one) { return !acts_on_rows(op, one); }));
    case Family::kSum:
      return acts_on_rows(op, first) ? Effect::kSums : Effect::kKeepsApart;
    case Family::kMean:
      return acts_on_rows(op, first) ? Effect::kAverages : Effect::kKeepsApart;
    case Family::kTrailing:
      return apart_if(all_rows(
          operands, [&](const Operand& one) { return axis(one) < rank(one) - trailing_dims(op); }));
    case Family::kLeading:
      return apart_if(all_rows(operands, [](const Operand& one) {
        return axis(one) == 0 && !is(one, "weight") && !is(one, "bias");
      }));
    case Family::kAttention:
      return attention(operands);
    case Family::kQuantized:
      return quantized(op, operands);
    case Family::kMixing:
      return Effect::kMixes;
    case Family::kMatmul:
      return matmul(op, operands);
    case Family::kLoss:
    case Family::kCountedLoss:
      return loss(op, operands, family);
    case Family::kBatchNorm:
      return batch_norm(op, operands);
    case Family::kRecurrent:
      return recurrent(op, operands);
    case Family::kLookup:
      return apart_if(all_rows(
          operands, [](const Operand& one) { return is(one, "self") || is(one, "elements"); }));
    case Family::kEmbedding:
      return apart_if(!first.rows && op.option("scale_grad_by_freq", 0) == 0);
    case Family::kGather:
      return gather(op, operands);
    case Family::kIndexSelect:
      return index_select(op, operands);
    case Family::kIndex:
      return index(op, operands);
    case Family::kMaskedSelect: {
      const Operand* mask = find_mask(op, operands);
      const bool aligned = mask != nullptr &&
                           (!first.rows || rank(first) - axis(first) == rank(*mask) - axis(*mask));
      return aligned ? Effect::kSelects : Effect::kMixes;
    }
    default:
      return Effect::kUnknown;
  }
}

}  // namespace vramgov
