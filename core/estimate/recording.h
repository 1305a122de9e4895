// Joins torch's allocator history with the marks that were set while the job ran.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "estimate/trace.h"

namespace vramgov::estimate {

// Marks come first, as the job runs; the history follows in batches. Each of its entries carries
// the number of the last mark that its thread set, and autograd's threads set none.
class Recording {
 public:
  using Address = std::uintptr_t;
  static constexpr int kUnmarked = -1;
  static constexpr std::size_t kMaxEvents = 20'000'000;

  // Each returns the mark's number.
  int enter(Phase phase);
  int enter_layer(int layer);
  int begin_pass();
  int end_step();
  int mark();  // that only names a place
  // The history after this mark only shows which blocks are libraries' workspaces, by freeing them.
  int end();

  // These label the blocks that contain the addresses at the time of the latest mark.
  void label(const std::vector<Address>& addresses, const std::vector<int>& layers, Kind kind);
  void label_outputs(const std::vector<Address>& addresses);
  // One convolution's input, weights and output together.
  void saw_convolution(Bytes bytes);

  void allocated(int mark, Address address, Bytes bytes, Address stream);
  void freed(int mark, Address address);
  // The allocator took memory from the driver or, if negative, gave it back.
  void reserved(int mark, Bytes bytes);

  // Call once, after the last of the history.
  void finish();

  // The number of events before a mark, once the recording is finished.
  std::size_t position(std::size_t mark) const { return marks_.at(mark).position; }
  const Trace& trace() const { return trace_; }
  Bytes peak_reserved_bytes() const { return peak_reserved_bytes_; }
  Bytes convolution_bytes() const { return convolution_bytes_; }

 private:
  struct Label {
    Address address;
    int layer;
    Kind kind;
  };
  struct Mark {
    Phase phase = Phase::kSetup;
    int step = 0;
    int pass = 0;
    int layer = kNoLayer;
    bool ended = false;
    std::vector<Label> labels;
    std::vector<Address> outputs;
    std::size_t position = 0;
  };

  Mark& add_mark();
  const Mark& reach(int mark);
  Block* holder(Address address);
  void add_event(Action action, int block);

  std::vector<Mark> marks_{1};
  int reached_ = 0;
  Trace trace_;
  std::map<Address, int> live_;
  std::vector<int> born_in_forward_;
  std::vector<bool> is_freed_;
  std::map<Address, int> streams_;
  Bytes reserved_bytes_ = 0;
  Bytes peak_reserved_bytes_ = 0;
  Bytes convolution_bytes_ = 0;
};

}  // namespace vramgov::estimate
