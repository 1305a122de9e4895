// Whether an optimizer treats its parameters apart, as the operators of its step show.
//
// Each storage has an owner, which is the parameter that its values come from, and a hash of the
// expression that has made them. One flow follows a whole step, and another the same step taken a
// parameter at a time. They give the same for any values if both end with the same expressions.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

namespace vramgov {

struct StepOperand {
  std::uint64_t storage = 0;
  std::string name;  // as in the operator's schema
  bool written = false;
};

// An operator on lists of tensors counts as one for each position.
struct StepOperator {
  std::string name;
  std::int64_t constants = 0;  // a hash of its other arguments, and of its operands' layouts
  bool random = false;
  std::vector<StepOperand> operands;
};

class ParameterFlow {
 public:
  static constexpr int kShared = -1;

  // Before the step. A count of steps does not `have_data`: it is the same for any gradients.
  void own(std::uint64_t storage, int parameter, std::int64_t label, bool has_data);
  // Only the parameters that are `due` have gradients in it, and only they are on the device.
  void begin_call(const std::vector<int>& due);

  // Asked before the operator runs, since that tensor is no stand-in.
  bool writes_outside(const StepOperator& op) const;
  void apply(const StepOperator& op, const std::vector<std::uint64_t>& results);
  // Python branches on them. Returns the parameter that they come from, or kShared.
  int read(const std::vector<std::uint64_t>& storages);

  // After the step: the parameter's tensors, and a hash of the plain values in its state.
  void finish(int parameter, const std::vector<std::uint64_t>& storages, std::int64_t plain);

  int owner_of(std::uint64_t storage) const;
  bool was_written(std::uint64_t storage) const;
  // For a parameter's data it says only whose it is, since any use for another is an obstacle.
  std::uint64_t source_of(std::uint64_t storage) const;
  // The number of parameters whose data this call has used.
  std::size_t turns() const { return begun_.size(); }

  // In words, and empty if there is none.
  const std::string& obstacle() const { return obstacle_; }
  std::string difference_from(const ParameterFlow& sliced) const;

 private:
  struct Contents {
    std::uint64_t expression = 0;
    int owner = kShared;
    bool has_data = false;
    bool was_written = false;
  };

  Contents contents_of(std::uint64_t storage) const;
  void join(Contents& joined, const Contents& other, const std::string& user);
  void require_due(int owner);
  void note(const std::string& obstacle);

  std::unordered_map<std::uint64_t, Contents> contents_;
  std::map<int, std::uint64_t> results_;
  std::set<int> due_;
  std::set<int> begun_;      // parameters whose data this call has used
  std::set<int> overtaken_;  // those of them since which Python has read another's
  std::uint64_t draws_ = 0;
  std::string obstacle_;
};

}  // namespace vramgov
