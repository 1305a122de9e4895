// Memory that a process shares with its descendants.
#pragma once

#include <optional>
#include <string>

#include "base/units.h"
#include "os/descriptor.h"

namespace vramgov {

// It starts as zeros, has no name on any disk, and stays mapped for the life of the process.
class SharedPage {
 public:
  // `name` shows in the mappings of every process that has it. Throws Error.
  static SharedPage create(const std::string& name, Bytes size_bytes);
  // Nothing if its creator is gone.
  static std::optional<SharedPage> open(const std::string& path, const std::string& name,
                                        Bytes size_bytes);

  void* data() const { return data_; }
  // For `open`, in another process.
  std::string path() const;

 private:
  SharedPage(Descriptor file, Bytes size_bytes);

  Descriptor file_;
  void* data_;
};

}  // namespace vramgov
