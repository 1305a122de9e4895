#include "split/parameter_flow.h"

#include "check.h"
#include "savings/tensor_slices.h"

using namespace vramgov;

namespace {

// Parameter n has its weight in storage 10 + n and its gradient in 20 + n.
ParameterFlow two_parameters() {
  ParameterFlow flow;
  for (int parameter = 0; parameter < 2; ++parameter) {
    flow.own(10 + parameter, parameter, 0, true);
    flow.own(20 + parameter, parameter, 1, true);
  }
  flow.begin_call({0, 1});
  return flow;
}

StepOperator addition(std::uint64_t target, std::uint64_t source, int rate = 1) {
  return {"add", rate, false, {{target, "self", true}, {source, "other", false}}};
}

ParameterFlow stepped(const std::vector<int>& order, int rate, bool draws) {
  ParameterFlow flow = two_parameters();
  for (const int parameter : order) {
    StepOperator update = addition(10 + parameter, 20 + parameter, rate);
    update.random = draws;
    flow.apply(update, {});
  }
  for (const int parameter : order) flow.finish(parameter, {10U + parameter}, 0);
  return flow;
}

}  // namespace

TEST(updates_may_change_places_unless_they_draw) {
  CHECK(stepped({0, 1}, 1, false).difference_from(stepped({1, 0}, 1, false)).empty());
  CHECK(stepped({0, 1}, 1, true).difference_from(stepped({0, 1}, 1, true)).empty());
  CHECK(!stepped({0, 1}, 1, true).difference_from(stepped({1, 0}, 1, true)).empty());
  CHECK(!stepped({0, 1}, 1, false).difference_from(stepped({0, 1}, 2, false)).empty());
}

TEST(a_temporary_carries_its_owner) {
  ParameterFlow flow = two_parameters();
  flow.apply({"norm", 0, false, {{20, "self", false}}}, {30});
  flow.apply(addition(10, 30), {});
  CHECK(flow.obstacle().empty());
  flow.apply(addition(11, 30), {});
  CHECK(flow.obstacle() == "`add` combines several parameters");
}

TEST(python_may_read_from_one_parameter_after_another_but_not_between) {
  ParameterFlow flow = two_parameters();
  CHECK(flow.read({99}) == ParameterFlow::kShared);
  CHECK(flow.read({20}) == 0);
  flow.apply(addition(10, 20), {});
  CHECK(flow.read({21}) == 1);
  flow.apply(addition(11, 21), {});
  CHECK(flow.obstacle().empty());
  flow.apply(addition(10, 20), {});
  CHECK(!flow.obstacle().empty());
}

TEST(data_is_known_by_its_parameter_and_any_other_tensor_by_its_expression) {
  ParameterFlow flow = two_parameters();
  flow.apply({"norm", 0, false, {{20, "self", false}}}, {30});
  flow.apply({"full", 1, false, {}}, {31});
  flow.apply({"full", 2, false, {}}, {32});
  CHECK(flow.turns() == 1);
  CHECK(flow.source_of(30) == flow.source_of(10));
  CHECK(flow.source_of(30) != flow.source_of(11));
  CHECK(flow.source_of(31) != flow.source_of(32));
}

TEST(a_slice_uses_only_its_own_parameters_and_writes_to_nothing_else) {
  ParameterFlow flow = two_parameters();
  CHECK(flow.writes_outside(addition(99, 20)));
  CHECK(!flow.writes_outside(addition(10, 99)));
  flow.begin_call({0});
  flow.apply(addition(11, 99), {});
  CHECK(flow.obstacle() == "it uses parameters that have no gradient");
}

TEST(state_may_not_be_an_alias) {
  ParameterFlow flow = two_parameters();
  flow.finish(0, {10, 20, 20}, 0);
  CHECK(!flow.obstacle().empty());
}

TEST(a_slice_is_prefetched_only_if_it_fits_beside_the_one_before) {
  const auto slices = plan::tensor_slices({10, 20, 30, 90, 10}, 100, 10);
  CHECK(slices.size() == 4);
  CHECK(slices[0].parameters == 2);
  CHECK(slices[1].is_prefetched);
  CHECK(!slices[2].is_prefetched);
  CHECK(!slices[3].is_prefetched);
  CHECK(plan::tensor_slices({10, 20, 30}, 100, 0).size() == 1);
  CHECK(plan::tensor_slices({}, 100, 0).size() == 1);
}
