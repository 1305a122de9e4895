#include "split/separation.h"

#include <algorithm>
#include <functional>
#include <random>

#include "check.h"
#include "split/layout.h"
#include "split/tiles.h"

using namespace vramgov;

namespace {

class Recorder {
 public:
  explicit Recorder(int samples) {
    trace.samples = samples;
    trace.batch = {fresh({samples, 4}, false), fresh({samples}, false)};
    weight = fresh({4, 4}, true);
    trace.parameters = {weight.storage};
  }

  TensorView call(const std::string& name, const std::vector<TensorView>& inputs,
                  const Sizes& sizes, const std::map<std::string, Sizes>& options = {}) {
    Operator op;
    op.name = name;
    op.pointwise = name == "mul" || name == "div" || name == "sqrt";
    op.options = options;
    for (const TensorView& input : inputs) {
      op.inputs.push_back({op.inputs.empty() ? "self" : "other", 0, false, input});
    }
    op.outputs = {fresh(sizes, std::ranges::any_of(inputs, &TensorView::requires_grad))};
    trace.outputs = op.outputs;
    trace.operators.push_back(op);
    return op.outputs[0];
  }

  TensorView hidden() { return call("mm", {trace.batch[0], weight}, {trace.samples, 4}); }

  Trace trace;
  TensorView weight;

 private:
  TensorView fresh(const Sizes& sizes, bool requires_grad) {
    const Sizes strides = sizes.size() == 2 ? Sizes{sizes[1], 1} : Sizes(sizes.size(), 1);
    return {++storages_, sizes, strides, 0, 4, Number::kFloating, requires_grad};
  }

  std::uint64_t storages_ = 0;
};

Separation judge(const std::function<void(Recorder&)>& loss) {
  Recorder large(3);
  Recorder small(2);
  loss(large);
  loss(small);
  return separate(large.trace, small.trace, {});
}

}  // namespace

TEST(a_weighted_mean_needs_the_whole_batchs_weight) {
  const Separation separation = judge([](Recorder& r) {
    const TensorView each = r.call("sum", {r.hidden()}, {r.trace.samples}, {{"dim", {-1}}});
    const TensorView total =
        r.call("sum", {r.call("mul", {each, r.trace.batch[1]}, each.sizes)}, {});
    r.call("div", {total, r.call("sum", {r.trace.batch[1]}, {})}, {});
  });
  CHECK(separation.obstacle.empty() && separation.sites.size() == 2 && separation.count_depth == 1);
  CHECK(separation.sites[0].kind == SiteKind::kGrows &&
        separation.sites[1].kind == SiteKind::kTotal);
}

TEST(the_operator_that_couples_is_named) {
  const auto culprit = [](const std::string& name, std::int64_t dim) {
    return judge([&](Recorder& r) {
             const TensorView hidden = r.hidden();
             r.call("mean", {r.call(name, {hidden}, hidden.sizes, {{"dim", {dim}}})}, {});
           })
        .culprit;
  };
  CHECK(culprit("_softmax", 1) == -1);
  CHECK(culprit("_softmax", -2) == 1);
  CHECK(culprit("mylib::unheard_of", 1) == 1);
  CHECK(judge([](Recorder& r) {
          r.call("sqrt", {r.call("mean", {r.hidden()}, {})}, {});
        }).culprit == 2);
}

TEST(quantised_operators_keep_rows_apart_unless_they_pick_outliers) {
  const auto culprit = [](const std::string& name, double threshold) {
    return judge([&](Recorder& r) {
             const TensorView hidden = r.hidden();
             const TensorView result = r.call(name, {hidden}, hidden.sizes);
             r.trace.operators.back().scalars = {threshold};
             r.call("mean", {result}, {});
           })
        .culprit;
  };
  CHECK(culprit("bitsandbytes::int8_vectorwise_quant", 0) == -1);
  CHECK(culprit("bitsandbytes::int8_vectorwise_quant", 6) == 1);
  CHECK(culprit("bitsandbytes::int8_double_quant", 0) == 1);
  CHECK(culprit("bitsandbytes::quantize_blockwise", 0) == 1);
  // Three dimensions or fewer are packed sequences, whose first dimension is the position.
  CHECK(culprit("flash_attn::_flash_attn_forward", 0) == 1);
  CHECK(culprit("_flash_attention_forward", 0) == 1);
}

TEST(a_placement_is_true_of_every_element_of_the_view) {
  int accepted = 0;
  for (unsigned seed = 0; seed < 200'000; ++seed) {
    std::minstd_rand random(seed * 2654435761U + 1);
    const auto up_to = [&](int most) { return static_cast<std::int64_t>(random() % (most + 1)); };
    const std::int64_t rows = 2 + up_to(1);
    const std::int64_t row_elements = 1 + up_to(7);
    const TensorView view{0, {1 + up_to(8), 1 + up_to(3)}, {up_to(8), up_to(24)}, up_to(8), 4};
    const auto inner = inner_of(view, 0, 4 * row_elements, rows);
    if (!inner) continue;
    ++accepted;
    for (std::int64_t i = 0; i < view.sizes[0]; ++i) {
      for (std::int64_t j = 0; j < view.sizes[1]; ++j) {
        const std::int64_t element = view.offset + i * view.strides[0] + j * view.strides[1];
        CHECK(element / row_elements % rows == i / *inner % rows);
      }
    }
  }
  CHECK(accepted > 1000);
}

TEST(tiles_need_a_row_of_the_result_for_each_row_and_draws_of_their_own) {
  const auto obstacle = [](const std::function<void(Recorder&)>& module) {
    Recorder whole(6);
    Recorder tile(2);
    module(whole);
    module(tile);
    return separate_tiles(whole.trace, tile.trace).obstacle;
  };
  const auto dropout = [](Recorder& r, const Sizes& mask_sizes) {
    const TensorView mask = r.call("rand", {}, mask_sizes);
    r.trace.operators.back().random = true;
    r.call("mul", {r.hidden(), mask}, {r.trace.samples, 4});
  };
  CHECK(obstacle([&](Recorder& r) { dropout(r, {r.trace.samples, 4}); }).empty());
  CHECK(obstacle([&](Recorder& r) { dropout(r, {4}); }).starts_with("draws"));
  CHECK(obstacle([](Recorder& r) { r.call("sum", {r.hidden()}, {}); }).starts_with("adds up"));
  CHECK(obstacle([](Recorder& r) { r.call("mean", {r.hidden()}, {}); }).starts_with("it returns"));
}

TEST(a_footprint_has_the_copies_that_the_cpu_makes_for_a_convolution) {
  Recorder r(10);
  r.call("convolution", {r.trace.batch[0], r.weight}, {10, 100});
  CHECK(footprint_of(r.trace, {}, {}, true).passing_bytes == 4000);
  CHECK(footprint_of(r.trace, {}, {}, false).passing_bytes == 8160);
}

TEST(a_footprint_has_what_follows_from_the_inputs) {
  Recorder r(10);
  const TensorView cast = r.call("sqrt", {r.weight}, {4, 4});
  const TensorView wide = r.call("mm", {r.trace.batch[0], cast}, {10, 100});
  const TensorView root = r.call("sqrt", {wide}, {10, 100});
  r.call("mm", {root, r.weight}, {10, 4});
  const plan::Footprint footprint = footprint_of(
      r.trace, {cast.storage, r.trace.batch[0].storage, root.storage, root.storage}, {}, true);
  CHECK(footprint.input_bytes == 200 && footprint.output_bytes == 160);
  CHECK(footprint.saved_bytes == 4000 && footprint.passing_bytes == 8000 && !footprint.draws);
}
