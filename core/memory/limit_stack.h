// Combines the limits of the governors and wrapped models on one device into the heap's one limit.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "memory/heap.h"

namespace vramgov {

// An owner's limit is that of its innermost open scope, or else its resting one. The heap gets the
// least of these among the owners that have an open scope or that stand, as a wrapped model does.
// While no governor has an open scope, the one that last rested or ended a step counts too.
//
// The user's allowance applies beneath all of this. Not thread-safe.
class LimitStack {
 public:
  using Owner = std::uint64_t;
  using Ticket = std::uint64_t;

  explicit LimitStack(Heap& heap) : heap_(heap) {}

  Owner add_owner(bool stands);
  // With its scopes. Whatever is asked for a removed owner has no effect.
  void remove_owner(Owner owner);
  void rest(Owner owner, Bytes limit_bytes);

  Ticket push(Owner owner, Bytes limit_bytes, bool is_step);
  // Also closes the owner's scopes that were opened inside it.
  void pop(Ticket ticket);

  // These two last until the owner's innermost scope ends, and return false if it has none.
  bool replace_limit(Owner owner, Bytes limit_bytes);
  bool allow_spill(Owner owner, Bytes more_bytes, const std::string& folder);

  // While it is withheld, no scope's spill applies. Says whether there is any.
  bool withhold_spill(bool is_withheld);

  bool in_step(Owner owner) const;
  Bytes limit_bytes() const { return least_bytes(0, true); }
  // What the others leave to this owner, whatever its own limit is.
  Bytes outer_bytes(Owner owner) const;

 private:
  struct Member {
    Owner owner;
    bool stands;
    Bytes resting_bytes = kUnlimited;
  };
  struct Scope {
    Ticket ticket;
    Owner owner;
    Bytes limit_bytes;
    bool is_step;
    std::optional<Overflow> overflow = {};
  };

  const Member* find(Owner owner) const;
  Scope* innermost(Owner owner);
  void make_latest(Owner owner);
  Bytes least_bytes(Owner left_out, bool with_resting_governor) const;
  LimitSource source_of(Bytes least_bytes) const;
  void apply();
  bool apply_overflow();

  Heap& heap_;
  std::vector<Member> members_;  // the latest comes last
  std::vector<Scope> scopes_;    // the innermost comes last
  std::uint64_t last_id_ = 0;
  bool overflows_ = false;
  bool is_withheld_ = false;
};

}  // namespace vramgov
