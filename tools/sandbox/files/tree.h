// Which of the names that the program sees are real, and which are in the scratch folder.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "sandbox/files/scratch.h"
#include "sandbox/files/system.h"

namespace vramgov::sandbox {

// A name that the program has touched, or a folder above one. If the name exists, the scratch
// folder has an entry at the same path. A name without a node is looked up where its folder is.
struct Node {
  Node* parent = nullptr;  // none once it is removed
  std::string name;
  std::string origin;      // the real entry that it began as, if any
  bool borrowed = false;   // the scratch entry is a stub, and the content is the origin's
  bool restamped = false;  // the stub's attributes were set
  std::map<std::string, Node*, std::less<>> children;
};

struct Spot {
  std::string path = "/";  // as the program sees it, without links
  std::string host = "/";  // where the content is, or would be
  Node* node = nullptr;
};

class Tree {
 public:
  explicit Tree(const Scratch& scratch);

  // The scratch entry for a path of the program's.
  std::string copy_of(const std::string& path) const { return path == "/" ? top_ : top_ + path; }
  bool is_copy(std::string_view host) const { return is_within(host, top_); }

  void descend(Spot& spot, std::string_view name) const;
  Spot locate(std::string_view path) const;

  // The program's path for a real or scratch entry. Nothing if it has removed the real one.
  std::optional<std::string> seen_as(const std::string& host) const;

  // Makes nodes down to `path`, with stubs for what is real.
  Node& adopt(std::string_view path);

  // These follow what was done to the scratch entries.
  void remove(Node& node);
  void exchange(Node& one, Node& other);

  // Of a real folder that has a node.
  std::vector<Entry> entries(const Spot& folder) const;

  // The first `most` paths at which the program now sees something other than what is real.
  std::vector<std::string> changes(std::size_t most) const;

 private:
  Node& add(Node& parent, std::string_view name);
  void collect(const Spot& folder, std::size_t most, std::vector<std::string>& found) const;

  std::string hidden_;
  std::string top_;
  std::deque<Node> nodes_;
  Node* root_;
  std::unordered_map<std::string, Node*> by_origin_;
};

}  // namespace vramgov::sandbox
