#include "dryrun/books/card.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <string_view>

namespace vramgov::dryrun {
namespace {

// -1 if the text has no such field.
Bytes field(const std::string& text, const std::string& key) {
  const auto at = text.find(key + "=");
  return at == std::string::npos ? -1 : std::strtoll(&text[at + key.size() + 1], nullptr, 10);
}

Rates rates_in(const std::string& text) {
  const auto rate = [&](const std::string& name) {
    return static_cast<double>(std::max<Bytes>(field(text, name + "_rate"), 1));
  };
  return {{rate("half"), rate("tf32"), rate("single"), rate("double")},
          rate("memory"),
          rate("link"),
          rate("host")};
}

// An index, or enough of a UUID to tell it from the others. -1 if it names no device.
int index_named(const Card& card, const std::string& name) {
  if (name.starts_with("GPU-")) {
    int found = -1;
    for (int index = 0; index < card.count; ++index) {
      if (!Card::uuid_text(index).starts_with(name)) continue;
      if (found >= 0) return -1;
      found = index;
    }
    return found;
  }
  char* end = nullptr;
  const long index = std::strtol(name.c_str(), &end, 10);
  return end != name.c_str() && index >= 0 && index < card.count ? static_cast<int>(index) : -1;
}

}  // namespace

std::optional<Card> Card::from_environment() {
  const char* text = std::getenv("VRAMGOV_DRYRUN_CARD");
  const char* path = std::getenv("VRAMGOV_DRYRUN_LEDGER");
  if (text == nullptr || path == nullptr) return std::nullopt;
  Card card{.memory_bytes = field(text, "memory_bytes"),
            .context_bytes = field(text, "context_bytes"),
            .host_bytes = field(text, "host_bytes"),
            .pinned_limit_bytes = field(text, "pinned_limit_bytes"),
            .count = static_cast<int>(field(text, "count")),
            .major = static_cast<int>(field(text, "major")),
            .minor = static_cast<int>(field(text, "minor")),
            .foreign_pids = field(text, "foreign_pids") == 1,
            .nvml_denied = field(text, "nvml_denied") == 1,
            .lacks_virtual_memory = field(text, "lacks_virtual_memory") == 1,
            .lacks_host_pages = field(text, "lacks_host_pages") == 1,
            .lacks_sharing = field(text, "lacks_sharing") == 1,
            .rates = rates_in(text),
            .ledger_path = path};
  if (card.memory_bytes <= 0 || card.context_bytes < 0 || card.host_bytes <= 0 ||
      card.pinned_limit_bytes < 0 || card.count < 1 || card.count > kMaxDevices || card.major < 0 ||
      card.minor < 0) {
    return std::nullopt;
  }
  return card;
}

Uuid Card::uuid(int index) {
  // The index comes first, so that a short prefix is enough to name a device.
  Uuid id = {0, 'v', 'r', 'a', 'm', 'g', 'o', 'v'};
  id[0] = 0xd0 + index;
  // The end tells cards apart, so that a job on one does not find the holders of another.
  const char* path = std::getenv("VRAMGOV_DRYRUN_LEDGER");
  const std::uint64_t card = std::hash<std::string_view>()(path != nullptr ? path : "");
  std::memcpy(&id[id.size() - sizeof card], &card, sizeof card);
  return id;
}

std::string Card::uuid_text(int index) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  const Uuid id = uuid(index);
  std::string text = "GPU";
  for (std::size_t at = 0; at < id.size(); ++at) {
    if (at == 0 || at == 4 || at == 6 || at == 8 || at == 10) text += '-';
    text += kDigits[id[at] / 16];
    text += kDigits[id[at] % 16];
  }
  return text;
}

std::string Card::pci_text(int index) {
  std::array<char, 24> text{};
  std::snprintf(text.data(), text.size(), "0000:%02X:00.0", pci_bus(index));
  return text.data();
}

std::vector<int> Card::visible(const char* setting) const {
  std::vector<int> indices;
  if (setting == nullptr) {
    indices.resize(count);
    std::iota(indices.begin(), indices.end(), 0);
    return indices;
  }
  // As in CUDA, the list ends at the first name that is wrong, and a repeat hides every device.
  for (std::string_view rest = setting; !rest.empty();) {
    const auto length = std::min(rest.find(','), rest.size());
    const int index = index_named(*this, std::string(rest.substr(0, length)));
    if (index < 0) break;
    if (std::count(indices.begin(), indices.end(), index) > 0) return {};
    indices.push_back(index);
    rest.remove_prefix(std::min(length + 1, rest.size()));
  }
  return indices;
}

}  // namespace vramgov::dryrun
