#include "dryrun/linking/refusal.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "dryrun/api/call.h"

namespace vramgov::dryrun {
namespace {

struct Family {
  std::string_view prefix;
  int status;
};

// A capital follows the prefix, which keeps out LAPACK's cungqr and libcurl. The first match wins.
constexpr auto kFamilies = std::to_array<Family>({
    {"cuda", kNotSupported},
    {"__cuda", kNotSupported},
    {"cublas", 15},
    {"cudnn", 3000},
    {"cudss", 4},
    {"cufft", 16},
    {"cupti", 27},
    {"curand", 203},
    {"cusolver", 9},
    {"cusparse", 10},
    {"cutensor", 15},
    {"cu", kNotSupported},
    {"nccl", 5},
    {"nvJitLink", 6},
    {"nvjpeg", 9},
    {"nvml", 3},
    {"nvrtc", 11},
});

const Family* family_of(std::string_view name) {
  static constexpr Family kNvshmem = {"nvshmem", 3};
  if (name.starts_with(kNvshmem.prefix)) return &kNvshmem;
  for (const Family& family : kFamilies) {
    if (name.size() <= family.prefix.size() || !name.starts_with(family.prefix)) continue;
    const char next = name[family.prefix.size()];
    if (next >= 'A' && next <= 'Z') return &family;
  }
  return nullptr;
}

// Such a call returns a pointer where the others return a status.
bool describes_an_error(std::string_view name) {
  constexpr std::array<std::string_view, 5> kEndings = {"ErrorString", "ErrorName", "StatusString",
                                                        "StatusName", "ncclGetLastError"};
  return std::any_of(kEndings.begin(), kEndings.end(),
                     [&](std::string_view ending) { return name.ends_with(ending); });
}

// Such a call only watches the device. torch probes with them, and goes on alike without them.
bool only_observes(std::string_view name) {
  return name.starts_with("nvml") || name.starts_with("cupti") || name.starts_with("cudaProfiler");
}

// C has no closures, so each name gets one of a fixed set of functions. torch and NVIDIA's Python
// bindings use about 2,000 between them; any beyond the set share the last.
constexpr std::size_t kSlots = 4096;

// Guarded by the process's mutex.
struct Names {
  std::map<std::string, std::size_t, std::less<>> slots;
  std::array<std::string_view, kSlots> by_slot;
  std::set<std::string> reported;
  const char* untaken = nullptr;
};

Names& names() {
  static auto* const all = new Names;
  return *all;
}

thread_local const char* last_sentence = "not supported on the dry-run GPU";

[[gnu::noinline]] std::intptr_t refuse_slot(std::size_t slot) {
  return refuse(slot + 1 < kSlots ? names().by_slot[slot] : "a CUDA call");
}

template <std::size_t kSlot>
std::intptr_t refuse_as() {
  return refuse_slot(kSlot);
}

template <std::size_t... kSlot>
constexpr std::array<std::intptr_t (*)(), kSlots> make_refusals(std::index_sequence<kSlot...>) {
  return {refuse_as<kSlot>...};
}

constexpr auto kRefusals = make_refusals(std::make_index_sequence<kSlots>());

}  // namespace

bool is_nvidia_call(std::string_view name) { return family_of(name) != nullptr; }

int refuse(std::string_view name) {
  locked([&](Process&) {
    const auto [sentence, first_time] =
        names().reported.insert(std::string(name) + " is not supported on the dry-run GPU");
    last_sentence = sentence->c_str();
    if (names().untaken == nullptr && !only_observes(name)) names().untaken = last_sentence;
    if (first_time) std::fprintf(stderr, "vramgov: %s\n", last_sentence);
  });
  const Family* family = family_of(name);
  if (family != nullptr && family->prefix == "cuda") last_error = kNotSupported;
  return family != nullptr ? family->status : kNotSupported;
}

void* refusal_for(std::string_view name) {
  if (describes_an_error(name)) return reinterpret_cast<void*>(last_refusal);
  std::size_t slot = kSlots - 1;
  locked([&](Process&) {
    Names& all = names();
    const auto [entry, added] = all.slots.emplace(name, std::min(all.slots.size(), slot));
    slot = entry->second;
    if (added) all.by_slot[slot] = entry->first;
  });
  return reinterpret_cast<void*>(kRefusals[slot]);
}

const char* last_refusal() { return last_sentence; }

// A sentence that names the first work refused since the last call, or null.
VRAMGOV_EXPORT const char* vramgov_dryrun_take_refusal() {
  const char* sentence = nullptr;
  locked([&](Process&) { sentence = std::exchange(names().untaken, nullptr); });
  return sentence;
}

}  // namespace vramgov::dryrun
