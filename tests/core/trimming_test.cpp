#include "split/trimming.h"

#include <algorithm>
#include <random>

#include "check.h"
#include "split/trimming_storage.h"

using namespace vramgov;
using namespace vramgov::trimming;

namespace {

constexpr int kSamples = 7;

int draw(std::mt19937& random, int low, int high) {
  return std::uniform_int_distribution(low, high)(random);
}

// Writes a trace of contiguous tensors. The batch is tokens and a mask.
class Program {
 public:
  explicit Program(int width) : width_(width) {
    recorded.widths = {width};
    recorded.trace.samples = kSamples;
    recorded.trace.batch = {tensor({kSamples, width}), tensor({kSamples, width})};
  }

  int width() const { return width_; }
  TensorView tokens() const { return recorded.trace.batch[0]; }
  TensorView mask() const { return recorded.trace.batch[1]; }

  TensorView tensor(const Sizes& sizes) {
    TensorView view;
    view.storage = ++storages_;
    view.sizes = view.strides = sizes;
    view.element_bytes = 4;
    std::int64_t stride = 1;
    for (int dim = view.rank() - 1; dim >= 0; --dim) {
      view.strides[dim] = stride;
      stride *= sizes[dim];
    }
    return view;
  }

  // The inputs are `self` and `other`.
  TensorView call(const std::string& name, const std::vector<TensorView>& inputs,
                  const Sizes& sizes, const Literals& literals = {}) {
    Operator op;
    op.name = name;
    op.pointwise = name == "mul" || name == "div";
    for (const TensorView& input : inputs) {
      op.inputs.push_back({op.inputs.empty() ? "self" : "other", 0, false, input});
    }
    op.outputs = {tensor(sizes)};
    recorded.trace.operators.push_back(op);
    recorded.literals.push_back(literals);
    return op.outputs[0];
  }

  TensorView masked() { return call("mul", {tokens(), mask()}, {kSamples, width_}); }

  WidthTrace recorded;

 private:
  int width_;
  std::uint64_t storages_ = 0;
};

TrimmingVerdict prove(const std::function<TensorView(Program&)>& function, double mask_fill = 0) {
  std::vector<WidthTrace> traces;
  for (const int width : {4, 5, 16}) {
    Program program(width);
    const TensorView output = function(program);
    program.recorded.trace.outputs = {output};
    traces.push_back(program.recorded);
  }
  using Kind = LeafFacts::Kind;
  return prove_trimming(traces, {{Kind::kPadded, 0, 9}, {Kind::kSolidMask, 0, mask_fill}});
}

bool contains(const Fact& fact, double number) {
  return fact.value.low <= number && number <= fact.value.high;
}

}  // namespace

TEST(a_masked_sum_is_proved_only_if_the_mask_is_zero_in_the_padding) {
  const auto sum = [](Program& program) { return program.call("sum", {program.masked()}, {}); };
  CHECK(prove(sum).obstacle.empty());
  CHECK(prove(sum, 1).culprit == 1);
}

TEST(the_operator_that_brings_the_width_in_is_blamed) {
  CHECK(prove([](Program& program) {
          const TensorView mean = program.call("mean", {program.masked()}, {});
          return program.call("mul", {mean, mean}, {});
        }).culprit == 1);
  CHECK(prove([](Program& program) {
          const TensorView sum = program.call("sum", {program.masked()}, {});
          return program.call("div", {sum}, {}, {{{"other", program.width()}}, ""});
        }).culprit == 2);
}

TEST(a_coefficient_of_zero_hides_nothing) {
  CHECK(!prove([](Program& program) {
           const TensorView sum = program.call("sum", {program.tokens()}, {});
           return program.call("mul", {sum}, {}, {{{"other", 0}}, ""});
         }).obstacle.empty());
}

TEST(an_unknown_operator_is_allowed_only_where_it_sees_no_position) {
  CHECK(prove([](Program& program) {
          return program.call("unknown", {program.call("sum", {program.masked()}, {})}, {});
        }).obstacle.empty());
  CHECK(prove([](Program& program) {
          return program.call("unknown", {program.masked()}, {});
        }).culprit == 1);
}

TEST(other_operators_at_another_width_are_refused) {
  CHECK(prove([](Program& program) {
          return program.call(program.width() > 8 ? "nansum" : "sum", {program.masked()}, {});
        }).obstacle.starts_with("runs other operators"));
}

TEST(arithmetic_on_facts_holds_for_every_number_that_they_allow) {
  for (unsigned seed = 0; seed < 5000; ++seed) {
    std::mt19937 random(seed);
    const int length = draw(random, 1, 4);
    const auto around = [&](double number) {
      const auto slack = [&] { return std::array{0.0, 0.0, 2.0, kInfinity}[draw(random, 0, 3)]; };
      return Interval{number - slack(), number + slack()};
    };
    const auto fact_of = [&](double number) {
      Fact fact;
      fact.value = around(number);
      fact.axis = draw(random, -1, 0);
      fact.past_length = around(number - length);
      return fact;
    };
    const auto allows = [&](const Fact& fact, double number) {
      const double past = number - length;
      return contains(fact, number) &&
             (fact.axis < 0 || (fact.past_length.low <= past && past <= fact.past_length.high));
    };
    const double x = draw(random, -3, 3);
    const double y = draw(random, -3, 3);
    const Fact left = fact_of(x);
    const Fact right = fact_of(y);
    CHECK(allows(plus(left, right), x + y) && allows(minus(left, right), x - y));
    CHECK(allows(times(left, right), x * y) && allows(negated(left), -x));
    CHECK(allows(less(left, right), x < y) && allows(equal(left, right), x == y));
    CHECK(allows(either(left, right), x) && allows(either(left, right), y));
    CHECK(allows(choose(left, right, exactly(8)), x != 0 ? y : 8));
  }
}

// A storage of [samples, width, 3] holds each element's position. Whatever is claimed about a
// random view of it is checked on every element.
TEST(a_view_is_followed_by_its_strides_or_given_up) {
  const Dimensions dimensions{{kSamples, kSamples, kSamples}, {{5, 6, 16}}};
  const Extent& width = dimensions.widths[0];
  const auto constant = [&](int number) { return dimensions.constant(number); };
  const Strided layout{{dimensions.samples, width, constant(3)},
                       {width * constant(3), constant(3), constant(1)},
                       constant(0)};
  AbstractTensor contents = uniform(layout.shape, {});
  find_positions(contents, dimensions);
  set_ramp(contents, 0, 0);
  const AbstractStorage storage(dimensions, layout, contents);

  int followed = 0;
  for (unsigned seed = 0; seed < 2000; ++seed) {
    std::mt19937 random(seed);
    Strided view = layout;
    for (int change = draw(random, 1, 3); change > 0; --change) {
      const int dim = draw(random, 0, static_cast<int>(view.shape.size()) - 1);
      const int kind = draw(random, 0, 3);
      if (kind < 2 && view.shape[dim].front() > 2) {  // slice off the first or the last
        view.shape[dim] = view.shape[dim] + -1;
        if (kind == 0) view.offset = view.offset - view.strides[dim] * constant(-1);
      } else if (kind == 2) {  // transpose
        std::swap(view.shape[dim], view.shape[0]);
        std::swap(view.strides[dim], view.strides[0]);
      } else if (dim > 0 && view.strides[dim - 1] == view.strides[dim] * view.shape[dim]) {
        view.shape[dim] = view.shape[dim] * view.shape[dim - 1];  // flatten
        view.shape.erase(view.shape.begin() + dim - 1);
        view.strides.erase(view.strides.begin() + dim - 1);
      }
    }
    const AbstractTensor tensor = storage.read(view);
    if (tensor.positions.empty()) {
      CHECK(!tensor.summary().is_stable());
      continue;
    }
    ++followed;
    const Position& position = tensor.positions[0];
    std::int64_t offset = view.offset.back();
    std::int64_t coordinate = 0;
    for (int dim = 0; dim < tensor.rank(); ++dim) {
      const int index = draw(random, 0, static_cast<int>(view.shape[dim].back()) - 1);
      offset += index * view.strides[dim].back();
      if (dim == position.dim) coordinate = index / position.inner.back() % position.count.back();
    }
    CHECK(position.ramp == offset / 3 % width.back() - coordinate);
  }
  CHECK(followed > 1000 && followed < 2000);
}
