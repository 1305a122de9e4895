#include "split/trimming.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "split/trimming_rules.h"

namespace vramgov::trimming {
namespace {

constexpr const char* kOtherOperators = "runs other operators at another padded width";

// The same tensor in each of the traces.
using Twins = std::vector<const TensorView*>;

struct Refused : std::exception {
  explicit Refused(TrimmingVerdict reason) : verdict(std::move(reason)) {}
  TrimmingVerdict verdict;
};

Strided strided(const Twins& twins) {
  const TensorView& first = *twins.front();
  Strided view{Shape(first.rank()), Shape(first.rank()), {}, first.number, first.element_bytes};
  for (const TensorView* twin : twins) {
    view.offset.push_back(twin->offset);
    for (int dim = 0; dim < first.rank(); ++dim) {
      view.shape[dim].push_back(twin->sizes[dim]);
      view.strides[dim].push_back(twin->strides[dim]);
    }
  }
  return view;
}

AbstractTensor batch_tensor(const Shape& shape, const LeafFacts& leaf,
                            const Dimensions& dimensions) {
  using Kind = LeafFacts::Kind;
  AbstractTensor tensor = uniform(shape, {});
  tensor.rows = Coordinate{0, dimensions.constant(1), shape.at(0), std::nullopt};
  if (leaf.kind == Kind::kLengths) {
    tensor.cells[0] = between(1, kInfinity);
    tensor.cells[0].axis = leaf.axis;
    tensor.cells[0].past_length = {0, 0};
  } else if (leaf.kind != Kind::kData) {
    Fact present = leaf.kind == Kind::kPadded ? Fact{} : exactly(1 - leaf.fill);
    Fact kept = leaf.kind == Kind::kMask ? between(0, 1) : present;
    find_positions(tensor, dimensions);
    kept.extreme = present.extreme = exactly(leaf.fill).is_masked();
    tensor.cells = {kept, exactly(leaf.fill), present, kept};
  }
  return tensor;
}

bool are_same(const Literals& left, const Literals& right) {
  const auto same = [](const auto& first, const auto& second) {
    return first == second || (std::isnan(first.second) && std::isnan(second.second));
  };
  return std::ranges::equal(left.numbers, right.numbers, same) && left.others == right.others;
}

// BatchNorm's schema does not say that it updates its statistics.
bool is_written(const Operator& op, const Argument& input) {
  return input.written || (input.name.starts_with("running_") && op.option("training", 0) != 0);
}

// Runs the traces side by side.
class Interpreter {
 public:
  explicit Interpreter(const std::vector<WidthTrace>& traces)
      : traces_(traces), made_(traces.size()) {
    dimensions_.widths.resize(traces.at(0).widths.size());
    for (const WidthTrace& trace : traces) {
      dimensions_.samples.push_back(trace.trace.samples);
      for (std::size_t axis = 0; axis < dimensions_.widths.size(); ++axis) {
        dimensions_.widths[axis].push_back(trace.widths.at(axis));
      }
    }
  }

  // Throws Refused.
  void run(const std::vector<LeafFacts>& leaves) {
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const Twins leaf = twins([&](const Trace& trace) { return &trace.batch.at(i); });
      make(leaf, batch_tensor(strided(leaf).shape, leaves[i], dimensions_));
    }
    const Trace& first = traces_.front().trace;
    for (const WidthTrace& trace : traces_) require_same_calls(first, trace.trace);
    for (call_ = 0; call_ < std::ssize(first.operators); ++call_) run_call();
    call_ = -1;
    for (std::size_t i = 0; i < first.outputs.size(); ++i) {
      require_stable(read(twins([&](const Trace& trace) { return &trace.outputs[i]; })));
    }
    for (std::size_t i = 0; i < first.kept.size(); ++i) {
      require_stable(read(twins([&](const Trace& trace) { return &trace.kept[i]; })));
    }
  }

 private:
  [[noreturn]] static void refuse(const char* obstacle, int culprit) {
    throw Refused({obstacle, std::max(culprit, -1)});
  }

  static void require_same_calls(const Trace& left, const Trace& right) {
    const auto same = [](const Operator& first, const Operator& second) {
      return first.name == second.name && first.grad_enabled == second.grad_enabled &&
             first.inputs.size() == second.inputs.size() &&
             first.outputs.size() == second.outputs.size();
    };
    if (!std::ranges::equal(left.operators, right.operators, same) ||
        left.outputs.size() != right.outputs.size() || left.kept.size() != right.kept.size()) {
      refuse(kOtherOperators, -1);
    }
  }

  static void require_stable(const AbstractTensor& output) {
    const Fact fact = output.summary();
    if (fact.culprit < 0 && std::ranges::any_of(output.shape, varies)) {
      refuse("returns a value for each padded position", -1);
    }
    if (!fact.is_stable()) refuse("may depend on the padding or on its width", fact.culprit);
  }

  Twins twins(const std::function<const TensorView*(const Trace&)>& find) const {
    Twins views;
    for (const WidthTrace& trace : traces_) {
      views.push_back(find(trace.trace));
      if (views.back()->rank() != views[0]->rank() || views.back()->number != views[0]->number ||
          views.back()->element_bytes != views[0]->element_bytes) {
        refuse(kOtherOperators, -1);
      }
    }
    return views;
  }

  void make(const Twins& views, AbstractTensor contents) {
    for (std::size_t i = 0; i < views.size(); ++i) made_[i][views[i]->storage] = storages_.size();
    storages_.emplace_back(dimensions_, strided(views), std::move(contents));
    storages_.back().blame(call_);
  }

  AbstractStorage& storage_of(const Twins& views) {
    const auto identity = [&](std::size_t trace) {
      const auto found = made_[trace].find(views[trace]->storage);
      return found == made_[trace].end() ? std::pair(false, views[trace]->storage)
                                         : std::pair(true, found->second);
    };
    const auto [is_made, index] = identity(0);
    for (std::size_t trace = 1; trace < views.size(); ++trace) {
      if (identity(trace) != identity(0)) refuse("takes other tensors at another width", call_);
    }
    return is_made ? storages_[index] : outside_;
  }

  AbstractTensor read(const Twins& views) { return storage_of(views).read(strided(views)); }

  void run_call() {
    const Operator& op = traces_.front().trace.operators[call_];
    const Literals& literals = traces_.front().literals.at(call_);
    // The gradient of these counts or lists the rows that the padding looks up.
    for (const char* option : {"scale_grad_by_freq", "sparse", "sparse_grad"}) {
      if (op.option(option, 0) != 0) refuse("has a gradient that shows the padding", call_);
    }
    AbstractCall call{op, literals, dimensions_, {}, {}};
    std::vector<Twins> written;
    for (std::size_t i = 0; i < op.inputs.size(); ++i) {
      const Twins input =
          twins([&](const Trace& trace) { return &trace.operators[call_].inputs[i].tensor; });
      call.inputs.push_back(read(input));
      if (is_written(op, op.inputs[i])) written.push_back(input);
    }
    std::vector<Twins> outputs;
    for (std::size_t i = 0; i < op.outputs.size(); ++i) {
      outputs.push_back(
          twins([&](const Trace& trace) { return &trace.operators[call_].outputs[i]; }));
      call.outputs.push_back(strided(outputs.back()));
    }

    const bool is_fixed = std::ranges::all_of(traces_, [&](const WidthTrace& trace) {
      return are_same(literals, trace.literals.at(call_));
    });
    const auto results = is_fixed ? apply_rule(call) : std::vector<AbstractTensor>{};
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const AbstractTensor result = i < results.size() ? results[i] : uniform({}, unstable());
      const auto is_output = [&](const Twins& input) {
        return input[0]->storage == outputs[i][0]->storage;
      };
      if (std::erase_if(written, is_output) > 0) {
        write(outputs[i], result);
      } else {
        make(outputs[i], result);
      }
    }
    for (const Twins& input : written) {
      write(input, uniform({}, is_fixed ? function_of_inputs(call) : unstable()));
    }
  }

  void write(const Twins& views, const AbstractTensor& values) {
    AbstractStorage& storage = storage_of(views);
    if (!storage.write(strided(views), values)) {
      refuse("stores a value that may depend on the padding", call_);
    }
    storage.blame(call_);
  }

  const std::vector<WidthTrace>& traces_;
  Dimensions dimensions_;
  std::vector<std::unordered_map<std::uint64_t, std::uint64_t>> made_;  // indices, in each trace
  std::vector<AbstractStorage> storages_;
  AbstractStorage outside_{dimensions_};
  int call_ = -1;
};

}  // namespace
}  // namespace vramgov::trimming

namespace vramgov {

TrimmingVerdict prove_trimming(const std::vector<WidthTrace>& traces,
                               const std::vector<LeafFacts>& leaves) {
  try {
    trimming::Interpreter(traces).run(leaves);
  } catch (const trimming::Refused& refused) {
    return refused.verdict;
  }
  return {};
}

}  // namespace vramgov
