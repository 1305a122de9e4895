#include "torch_abi/operator_hash.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <memory>
#include <span>
#include <sstream>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "os/library.h"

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
constexpr int kNeedsInputsFlag = 10;
constexpr std::uint32_t kTags = 256;

// The start of c10::TensorImpl.
struct TensorHead {
  std::array<Address, 2> table_and_counts;
  Address storage;
};

struct ListHead;

// c10::IValue.
struct Boxed {
  const void* payload;
  std::uint32_t tag;

  const TensorHead* tensor() const { return static_cast<const TensorHead*>(payload); }
  const ListHead* list() const { return static_cast<const ListHead*>(payload); }
};

// The start of c10::detail::ListImpl.
struct ListHead {
  std::array<Address, 2> table_and_counts;
  const Boxed* begin;
  const Boxed* end;
};

struct BoxedList {
  const Boxed* first;
  std::size_t size;
};

// std::optional<at::StepCallbacks>. Only torch touches it, in the place that its caller provides.
struct StepCallbacks {
  StepCallbacks(const StepCallbacks&) = delete;
};
using FindCallbacks = StepCallbacks(std::uint8_t scope);
constexpr std::uint8_t kOperatorScope = 0;
constexpr std::uint8_t kUnwatchedScope = 3;  // for mobile builds' tracing of dtypes

// Set once, before any thread hashes.
struct {
  const char* (*name)(const void* record);
  const char* (*overload)(const void* record);
  std::size_t (*count_inputs)(const void* record);
  std::ostream& (*print)(std::ostream&, const Boxed&);
  bool (*has_callbacks)();
  FindCallbacks* find_callbacks;
  std::uint64_t inputs_words = ~std::uint64_t{0};  // a bit for each place in at::RecordFunction
  std::uint32_t tensor_tag;
  std::uint32_t list_tag;
  std::array<bool, kTags> is_plain;
  std::array<bool, kTags> is_inline;  // its payload is the value itself
} torch_calls;

thread_local std::uint64_t hash;
thread_local int depth;
thread_local bool is_only_watcher;
thread_local std::vector<Address> known_addresses;
thread_local std::size_t probed_arguments;

void mix(std::uint64_t value) { hash = (hash ^ (hash >> 32) ^ value) * 0x9e3779b97f4a7c15; }
void mix(std::string_view text) { mix(std::hash<std::string_view>{}(text)); }

void mix_place(Address address) {
  const auto place = std::ranges::find(known_addresses, address);
  mix(static_cast<std::uint64_t>(place - known_addresses.begin()));
}

const BoxedList& list_at(const void* record, int word) {
  return *reinterpret_cast<const BoxedList*>(static_cast<const Address*>(record) + word);
}

// Only the outermost operators count: what they call in turn depends on sizes.
std::unique_ptr<char> hash_name(const void* record) {
  if (depth++ == 0) mix(torch_calls.name(record));
  return nullptr;
}

void leave(const void* /*record*/, void* /*context*/) { --depth; }

// Most calls are nested ones, and torch makes a record of each for which it finds a callback.
StepCallbacks find_outermost_callbacks(std::uint8_t scope) {
  const bool skips = depth > 0 && is_only_watcher && scope == kOperatorScope;
  return torch_calls.find_callbacks(skips ? kUnwatchedScope : scope);
}

// An autograd.Function has a record too, and what it calls is up to Python.
bool is_operator(const void* record) {
  return std::string_view(torch_calls.name(record)).find("::") != std::string_view::npos;
}

void leave_call(const void* /*record*/, void* /*context*/) { depth = std::max(depth - 1, 0); }

void mix_printed(const Boxed& value) {
  thread_local std::ostringstream text;
  text.str({});
  torch_calls.print(text, value);
  mix(text.view());
}

// Other values, such as process groups, would print addresses or tensors.
void mix_values(std::span<const Boxed> values) {
  mix(values.size());
  for (const Boxed& value : values) {
    mix(value.tag);
    if (value.tag == torch_calls.tensor_tag) {
      mix_place(reinterpret_cast<Address>(value.tensor()));
      mix_place(value.tensor()->storage);
    } else if (value.tag == torch_calls.list_tag) {
      mix_values({value.list()->begin, value.list()->end});
    } else if (torch_calls.is_inline[value.tag % kTags]) {
      mix(reinterpret_cast<Address>(value.payload));
    } else if (torch_calls.is_plain[value.tag % kTags]) {
      mix_printed(value);
    }
  }
}

std::unique_ptr<char> hash_call(const void* record) {
  if (depth == 0 && !is_operator(record)) return nullptr;
  if (depth++ > 0) return nullptr;
  mix(torch_calls.name(record));
  mix(torch_calls.overload(record));
  const BoxedList& stack = list_at(record, std::countr_zero(torch_calls.inputs_words));
  // TorchScript passes its whole stack.
  const std::size_t count = std::min(stack.size, torch_calls.count_inputs(record));
  mix_values(std::span(stack.first, stack.size).last(count));
  return nullptr;
}

// No pointer has these bits.
void learn_plain(const Boxed& value) {
  const auto bits = reinterpret_cast<Address>(value.payload);
  torch_calls.is_plain[value.tag % kTags] = true;
  torch_calls.is_inline[value.tag % kTags] |= bits == 0 || bits == std::bit_cast<Address>(0.5);
}

// The record and the arguments are both in the dispatcher's frames, so no wild pointer is read.
std::unique_ptr<char> probe_layout(const void* record) {
  constexpr int kWordsSearched = 48;
  constexpr Address kNearBytes = 4096;
  if (depth++ > 0) return nullptr;
  const auto here = reinterpret_cast<Address>(__builtin_frame_address(0));
  for (int word = 0; word < kWordsSearched; ++word) {
    const auto [inputs, size] = list_at(record, word);
    const auto address = reinterpret_cast<Address>(inputs);
    if (size != probed_arguments || address < here ||
        address > reinterpret_cast<Address>(record) + kNearBytes ||
        reinterpret_cast<Address>(inputs[0].tensor()) != known_addresses[0] ||
        inputs[0].tensor()->storage != known_addresses[1] ||
        inputs[1].list()->end != inputs[1].list()->begin + 2) {
      continue;
    }
    torch_calls.tensor_tag = inputs[0].tag;
    torch_calls.list_tag = inputs[1].tag;
    learn_plain(*inputs[1].list()->begin);
    std::ranges::for_each(std::span(inputs, size).subspan(2), learn_plain);
    hash |= std::uint64_t{1} << word;
  }
  hash = torch_calls.inputs_words &= hash;
  return nullptr;
}

std::uint64_t add_callback(void* add, Callback callback) {
  callback.flags[kNeedsInputsFlag] = callback.start != hash_name;
  hash = 0;
  depth = 0;
  is_only_watcher = !torch_calls.has_callbacks();
  return reinterpret_cast<std::uint64_t (*)(Callback)>(add)(callback);
}

}  // namespace

OperatorHash::OperatorHash(const std::string& library) {
  const auto torch = Library::already_loaded(library.c_str());
  if (!torch) throw Error(library + " is not loaded.");
  const auto find = [&]<class Function>(Function*& pointer, const char* symbol) {
    pointer = torch->find<Function>(symbol);
    if (pointer == nullptr) throw Error(library + " has no " + symbol + ".");
  };
  find(add_, "_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE");
  find(remove_, "_ZN2at14removeCallbackEm");
  find(torch_calls.name, "_ZNK2at14RecordFunction4nameEv");
  find(torch_calls.overload, "_ZNK2at14RecordFunction13overload_nameEv");
  find(torch_calls.count_inputs, "_ZNK2at14RecordFunction10num_inputsEv");
  find(torch_calls.print, "_ZN3c10lsERSoRKNS_6IValueE");
  find(torch_calls.has_callbacks, "_ZN2at12hasCallbacksEv");
  const char* find_callbacks = "_ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE";
  find(torch_calls.find_callbacks, find_callbacks);
  if (torch->imported<FindCallbacks>(find_callbacks) != nullptr) {
    torch->rebind(find_callbacks, find_outermost_callbacks);
  }
}

void OperatorHash::start() { handle_ = add_callback(add_, {hash_name, leave}); }

void OperatorHash::start_exact(std::vector<Address> known) {
  known_addresses = std::move(known);
  handle_ = add_callback(add_, {hash_call, leave_call});
  for (const Address one : known_addresses) mix_place(one);  // which of them are the same
}

void OperatorHash::start_probe(Address tensor, Address storage, std::size_t arguments) {
  probed_arguments = arguments;
  known_addresses = {tensor, storage};
  handle_ = add_callback(add_, {probe_layout, leave});
}

std::uint64_t OperatorHash::stop() {
  is_only_watcher = false;
  reinterpret_cast<void (*)(std::uint64_t)>(remove_)(handle_);
  return hash;
}

}  // namespace vramgov
