#include "memory/limit_stack.h"

#include <algorithm>

namespace vramgov {

LimitStack::Owner LimitStack::add_owner(bool stands) {
  members_.insert(members_.begin(), {++last_id_, stands});
  return last_id_;
}

void LimitStack::remove_owner(Owner owner) {
  std::erase_if(members_, [&](const Member& member) { return member.owner == owner; });
  std::erase_if(scopes_, [&](const Scope& scope) { return scope.owner == owner; });
  apply();
}

void LimitStack::rest(Owner owner, Bytes limit_bytes) {
  if (find(owner) == nullptr) return;
  make_latest(owner);
  members_.back().resting_bytes = limit_bytes;
  apply();
}

LimitStack::Ticket LimitStack::push(Owner owner, Bytes limit_bytes, bool is_step) {
  scopes_.push_back({++last_id_, owner, limit_bytes, is_step});
  apply();
  return last_id_;
}

void LimitStack::pop(Ticket ticket) {
  const auto found = std::ranges::find(scopes_, ticket, &Scope::ticket);
  if (found == scopes_.end()) return;
  const Owner owner = found->owner;
  if (found->is_step) make_latest(owner);
  std::erase_if(scopes_,
                [&](const Scope& scope) { return scope.owner == owner && scope.ticket >= ticket; });
  apply();
}

bool LimitStack::replace_limit(Owner owner, Bytes limit_bytes) {
  Scope* scope = innermost(owner);
  if (scope == nullptr) return false;
  scope->limit_bytes = limit_bytes;
  apply();
  return true;
}

bool LimitStack::allow_spill(Owner owner, Bytes more_bytes, const std::string& folder) {
  Scope* scope = innermost(owner);
  if (scope == nullptr) return false;
  const Bytes committed_bytes = heap_.committed_spill_bytes();
  const Bytes most_bytes = std::clamp<Bytes>(more_bytes, 0, kUnlimited - committed_bytes);
  scope->overflow = {committed_bytes + most_bytes, folder};
  apply();
  return true;
}

bool LimitStack::withhold_spill(bool is_withheld) {
  is_withheld_ = is_withheld;
  return apply_overflow();
}

bool LimitStack::in_step(Owner owner) const {
  return std::ranges::any_of(
      scopes_, [&](const Scope& scope) { return scope.owner == owner && scope.is_step; });
}

// A governor displaces one that rests, and a wrapped model does not.
Bytes LimitStack::outer_bytes(Owner owner) const {
  const Member* member = find(owner);
  return least_bytes(owner, member != nullptr && member->stands);
}

const LimitStack::Member* LimitStack::find(Owner owner) const {
  const auto found = std::ranges::find(members_, owner, &Member::owner);
  return found != members_.end() ? &*found : nullptr;
}

LimitStack::Scope* LimitStack::innermost(Owner owner) {
  const auto found = std::ranges::find(scopes_.rbegin(), scopes_.rend(), owner, &Scope::owner);
  return found != scopes_.rend() ? &*found : nullptr;
}

void LimitStack::make_latest(Owner owner) {
  const auto found = std::ranges::find(members_, owner, &Member::owner);
  if (found != members_.end()) std::rotate(found, found + 1, members_.end());
}

Bytes LimitStack::least_bytes(Owner left_out, bool with_resting_governor) const {
  Bytes least = kUnlimited;
  Bytes resting_governor_bytes = kUnlimited;
  for (const Member& member : members_) {
    if (member.owner == left_out) continue;
    const auto scope =
        std::ranges::find(scopes_.rbegin(), scopes_.rend(), member.owner, &Scope::owner);
    if (scope != scopes_.rend()) {
      least = std::min(least, scope->limit_bytes);
      with_resting_governor = with_resting_governor && member.stands;
    } else if (member.stands) {
      least = std::min(least, member.resting_bytes);
    } else {
      resting_governor_bytes = member.resting_bytes;
    }
  }
  return with_resting_governor ? std::min(least, resting_governor_bytes) : least;
}

LimitSource LimitStack::source_of(Bytes least_bytes) const {
  for (const Scope& scope : scopes_) {
    const Member* member = find(scope.owner);
    if (member != nullptr && !member->stands) return LimitSource::kGovernorStep;
  }
  const bool is_wrapped = std::ranges::any_of(members_, [&](const Member& member) {
    return member.stands && member.resting_bytes == least_bytes;
  });
  return is_wrapped ? LimitSource::kWrap : LimitSource::kGovernor;
}

void LimitStack::apply() {
  const Bytes least = limit_bytes();
  heap_.set_limit(least);
  heap_.limit_notice().set_model_limit(source_of(least), least);
  apply_overflow();
}

bool LimitStack::apply_overflow() {
  const Overflow* overflow = nullptr;
  for (const Scope& scope : scopes_) {
    if (scope.overflow) overflow = &*scope.overflow;
  }
  const bool applies = overflow != nullptr && !is_withheld_;
  if (applies || overflows_) heap_.set_overflow(applies ? *overflow : Overflow{});
  overflows_ = applies;
  return overflow != nullptr;
}

}  // namespace vramgov
