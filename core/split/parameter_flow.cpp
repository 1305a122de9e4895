#include "split/parameter_flow.h"

#include <algorithm>
#include <functional>

#include "base/hash.h"

namespace vramgov {
namespace {

// bitsandbytes declares its gradients and its tables of codes as written, and only reads them.
bool is_written_by(const StepOperator& op, const StepOperand& operand) {
  const bool is_only_read = op.name.starts_with("bitsandbytes::optimizer_update") &&
                            (operand.name == "g" || operand.name.starts_with("qmap"));
  return operand.written && !is_only_read;
}

}  // namespace

void ParameterFlow::own(std::uint64_t storage, int parameter, std::int64_t label, bool has_data) {
  contents_[storage] = {mix(parameter, label), parameter, has_data};
}

void ParameterFlow::begin_call(const std::vector<int>& due) {
  due_ = {due.begin(), due.end()};
  begun_.clear();
  overtaken_.clear();
}

bool ParameterFlow::writes_outside(const StepOperator& op) const {
  return std::ranges::any_of(op.operands, [&](const StepOperand& operand) {
    return is_written_by(op, operand) && !contents_.contains(operand.storage);
  });
}

void ParameterFlow::apply(const StepOperator& op, const std::vector<std::uint64_t>& results) {
  const std::uint64_t name = std::hash<std::string>{}(op.name);
  Contents made{.expression = mix(name, op.constants), .was_written = true};
  if (op.random) made.expression = draws_ = mix(draws_, made.expression);
  std::vector<std::uint64_t> written = results;
  for (const StepOperand& operand : op.operands) {
    join(made, contents_of(operand.storage), "`" + op.name + "`");
    if (is_written_by(op, operand)) written.push_back(operand.storage);
  }
  made.has_data &= !op.name.ends_with("_like") && !op.name.starts_with("new_");
  require_due(made.owner);
  if (made.has_data) begun_.insert(made.owner);
  if (overtaken_.contains(made.owner)) {
    note("Python branches on one parameter in the middle of another's update");
  }
  for (const std::uint64_t storage : written) {
    made.expression = mix(made.expression, 1);
    contents_[storage] = made;
  }
}

int ParameterFlow::read(const std::vector<std::uint64_t>& storages) {
  Contents joined;
  for (const std::uint64_t storage : storages) join(joined, contents_of(storage), "a comparison");
  if (joined.owner == kShared) return kShared;
  require_due(joined.owner);
  begun_.insert(joined.owner);
  for (const int parameter : begun_) {
    if (parameter != joined.owner) overtaken_.insert(parameter);
  }
  return joined.owner;
}

void ParameterFlow::finish(int parameter, const std::vector<std::uint64_t>& storages,
                           std::int64_t plain) {
  Contents joined{.expression = static_cast<std::uint64_t>(plain), .owner = parameter};
  for (const std::uint64_t storage : storages) join(joined, contents_of(storage), "its state");
  if (std::set(storages.begin(), storages.end()).size() < storages.size()) {
    note("its state shares memory with a weight, a gradient or other state");
  }
  results_[parameter] = joined.expression;
}

int ParameterFlow::owner_of(std::uint64_t storage) const { return contents_of(storage).owner; }

std::uint64_t ParameterFlow::source_of(std::uint64_t storage) const {
  const Contents contents = contents_of(storage);
  return contents.has_data ? contents.owner : contents.expression;
}

bool ParameterFlow::was_written(std::uint64_t storage) const {
  return contents_of(storage).was_written;
}

std::string ParameterFlow::difference_from(const ParameterFlow& sliced) const {
  if (!obstacle_.empty()) return obstacle_;
  if (!sliced.obstacle_.empty()) return sliced.obstacle_;
  if (draws_ != sliced.draws_) return "its random draws depend on which parameters it updates";
  if (results_ != sliced.results_) return "a parameter's update depends on the other parameters";
  return "";
}

ParameterFlow::Contents ParameterFlow::contents_of(std::uint64_t storage) const {
  const auto found = contents_.find(storage);
  return found == contents_.end() ? Contents{.expression = storage} : found->second;
}

void ParameterFlow::join(Contents& joined, const Contents& other, const std::string& user) {
  joined.expression = mix(joined.expression, other.expression);
  joined.has_data |= other.has_data;
  if (other.owner == kShared) return;
  if (joined.owner != kShared && joined.owner != other.owner) {
    note(user + " combines several parameters");
  }
  joined.owner = other.owner;
}

void ParameterFlow::require_due(int owner) {
  if (owner != kShared && !due_.contains(owner)) note("it uses parameters that have no gradient");
}

void ParameterFlow::note(const std::string& obstacle) {
  if (obstacle_.empty()) obstacle_ = obstacle;
}

}  // namespace vramgov
