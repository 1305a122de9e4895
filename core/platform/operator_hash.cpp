#include "platform/operator_hash.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <string_view>

#include "base/error.h"

namespace vramgov {
namespace {

// at::RecordFunctionCallback. The flags are one for each scope, of which the first is "operator",
// and then requests for inputs, outputs and ids. Spare zeros allow for more scopes.
struct Callback {
  std::unique_ptr<char> (*start)(const void* record);
  void (*end)(const void* record, void* context);
  double sampling_probability = 1;
  std::array<bool, 104> flags{true};
};

std::atomic<const char* (*)(const void*)> operator_name;
thread_local std::uint64_t hash;
thread_local int depth;

// Only the outermost operators count: what they call in turn depends on sizes.
std::unique_ptr<char> on_start(const void* record) {
  if (depth++ == 0)
    hash = hash * 0x100000001b3 + std::hash<std::string_view>{}(operator_name.load()(record));
  return nullptr;
}

void on_end(const void* /*record*/, void* /*context*/) { --depth; }

}  // namespace

OperatorHash::OperatorHash(const std::string& library) {
  void* torch = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (torch == nullptr) throw Error(library + " is not loaded.");
  add_ = dlsym(torch, "_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE");
  remove_ = dlsym(torch, "_ZN2at14removeCallbackEm");
  void* name = dlsym(torch, "_ZNK2at14RecordFunction4nameEv");
  dlclose(torch);
  if (add_ == nullptr || remove_ == nullptr || name == nullptr) {
    throw Error(library + " has no profiler callbacks.");
  }
  operator_name = reinterpret_cast<const char* (*)(const void*)>(name);
}

void OperatorHash::start() {
  hash = 0;
  depth = 0;
  handle_ = reinterpret_cast<std::uint64_t (*)(Callback)>(add_)({on_start, on_end});
}

std::uint64_t OperatorHash::stop() {
  reinterpret_cast<void (*)(std::uint64_t)>(remove_)(handle_);
  return hash;
}

}  // namespace vramgov
