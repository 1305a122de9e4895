#include "platform/operator_hash.h"

#include <dlfcn.h>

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

// The start of c10::TensorImpl.
struct TensorHead {
  std::array<Address, 2> table_and_counts;
  Address storage;
};

// c10::IValue. The payload is a pointer only under the tag of a tensor.
struct Boxed {
  const TensorHead* tensor;
  std::uint32_t tag;
};

struct BoxedList {
  const Boxed* first;
  std::size_t size;
};

// Set once, before any thread hashes.
struct {
  const char* (*name)(const void* record);
  const char* (*overload)(const void* record);
  bool (*is_int_list)(const Boxed*);
  std::ostream& (*print)(std::ostream&, const Boxed&);
  std::uint64_t inputs_words =
      ~std::uint64_t{0};  // a bit for each in at::RecordFunction that may be
  std::uint32_t tensor_tag;
  std::uint32_t list_tag;
} torch_calls;

thread_local std::uint64_t hash;
thread_local int depth;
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

// An autograd.Function has a record too, and what it calls is up to Python.
bool is_operator(const void* record) {
  return std::string_view(torch_calls.name(record)).find("::") != std::string_view::npos;
}

void leave_call(const void* record, void* /*context*/) { depth -= is_operator(record) ? 1 : 0; }

std::unique_ptr<char> hash_call(const void* record) {
  if (!is_operator(record) || depth++ > 0) return nullptr;
  mix(torch_calls.name(record));
  mix(torch_calls.overload(record));
  thread_local std::ostringstream text;
  text.str({});
  const BoxedList& inputs = list_at(record, std::countr_zero(torch_calls.inputs_words));
  for (const Boxed& input : std::span(inputs.first, inputs.size)) {
    if (input.tag == torch_calls.tensor_tag) {
      mix_place(reinterpret_cast<Address>(input.tensor));
      mix_place(input.tensor->storage);
    } else if (input.tag != torch_calls.list_tag || torch_calls.is_int_list(&input)) {
      torch_calls.print(text, input);
    }
    text.put(',');
  }
  mix(text.view());
  return nullptr;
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
        reinterpret_cast<Address>(inputs[0].tensor) != known_addresses[0] ||
        inputs[0].tensor->storage != known_addresses[1]) {
      continue;
    }
    torch_calls.tensor_tag = inputs[0].tag;
    torch_calls.list_tag = inputs[1].tag;
    hash |= std::uint64_t{1} << word;
  }
  hash = torch_calls.inputs_words &= hash;
  return nullptr;
}

std::uint64_t add_callback(void* add, Callback callback) {
  callback.flags[kNeedsInputsFlag] = callback.start != hash_name;
  hash = 0;
  depth = 0;
  return reinterpret_cast<std::uint64_t (*)(Callback)>(add)(callback);
}

}  // namespace

OperatorHash::OperatorHash(const std::string& library) {
  const std::unique_ptr<void, int (*)(void*)> torch(
      dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose);
  if (torch == nullptr) throw Error(library + " is not loaded.");
  const auto find = [&]<class Pointer>(Pointer& pointer, const char* symbol) {
    pointer = reinterpret_cast<Pointer>(dlsym(torch.get(), symbol));
    if (pointer == nullptr) throw Error(library + " has no " + symbol + ".");
  };
  find(add_, "_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE");
  find(remove_, "_ZN2at14removeCallbackEm");
  find(torch_calls.name, "_ZNK2at14RecordFunction4nameEv");
  find(torch_calls.overload, "_ZNK2at14RecordFunction13overload_nameEv");
  find(torch_calls.is_int_list, "_ZNK3c106IValue9isIntListEv");
  find(torch_calls.print, "_ZN3c10lsERSoRKNS_6IValueE");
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
  reinterpret_cast<void (*)(std::uint64_t)>(remove_)(handle_);
  return hash;
}

}  // namespace vramgov
