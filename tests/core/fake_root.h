// A folder that stands in for / when a sensor reads /proc and /sys.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

#include "base/units.h"

class FakeRoot {
 public:
  FakeRoot() : path_(std::filesystem::temp_directory_path() / "vramgov-root-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
  }
  FakeRoot(const FakeRoot&) = delete;
  FakeRoot& operator=(const FakeRoot&) = delete;
  ~FakeRoot() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

  void write(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(path_ + file).parent_path());
    std::ofstream(path_ + file) << text;
  }

  void write_meminfo(vramgov::Bytes total, vramgov::Bytes available, vramgov::Bytes anon) const {
    write("/proc/meminfo", line("MemTotal", total) + line("MemFree", available) +
                               line("MemAvailable", available) + line("AnonPages", anon));
  }

  void write_own(vramgov::Bytes anon) const { write("/proc/self/status", line("RssAnon", anon)); }

 private:
  static std::string line(const std::string& key, vramgov::Bytes bytes) {
    return key + ":\t " + std::to_string(bytes / vramgov::kKiB) + " kB\n";
  }

  std::string path_;
};
