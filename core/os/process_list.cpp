#include "os/process_list.h"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "os/live_file.h"

namespace vramgov {
namespace {

constexpr std::size_t kLongestName = 100;

LiveFile file_about(int pid, const char* name) {
  return LiveFile("/proc/" + std::to_string(pid) + "/" + name);
}

std::string without_folders(const std::string& word) {
  const std::string start = word.substr(0, word.find(" -"));  // a program may rewrite its title
  return start.substr(start.rfind('/') + 1);
}

std::optional<std::string> name_of(int pid) {
  LiveFile command = file_about(pid, "cmdline");
  const std::vector<std::string_view> words = split_at(command.read(), '\0');
  if (words.empty()) return std::nullopt;
  return short_name({words.begin(), words.end()});
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

int own_pid() { return getpid(); }
std::int64_t own_uid() { return geteuid(); }

std::string user_name(std::int64_t uid) {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  getpwuid_r(static_cast<uid_t>(uid), &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? found->pw_name : std::to_string(uid);
}

std::string short_name(const std::vector<std::string>& command) {
  if (command.empty()) return {};
  std::string name = without_folders(command.front());
  for (std::size_t i = 1; name.starts_with("python") && i < command.size(); ++i) {
    if (command[i] == "-c") break;
    if (command[i].starts_with('-') || command[i - 1] == "-W" || command[i - 1] == "-X") continue;
    name.append(" ").append(without_folders(command[i]));
    break;
  }
  return name.substr(0, kLongestName);
}

std::optional<std::string> own_name() { return name_of(own_pid()); }

std::optional<Bytes> ram_of(int pid) {
  LiveFile file = file_about(pid, "status");
  const std::string_view status = file.read();
  const auto anonymous = field(status, "RssAnon:");
  if (!anonymous && !field(status, "VmRSS:")) return std::nullopt;
  return kKiB * (anonymous ? *anonymous + field(status, "RssShmem:").value_or(0)
                           : field(status, "VmRSS:").value_or(0));
}

std::vector<Tenant> tenants_of_ram() {
  std::vector<Tenant> tenants;
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry("/proc", ignored), end; entry != end;
       entry.increment(ignored)) {
    const int pid = static_cast<int>(leading_number(entry->path().filename().native()).value_or(0));
    if (const auto bytes = pid > 0 ? ram_of(pid) : std::nullopt) tenants.push_back({pid, bytes});
  }
  return tenants;
}

void look_up_name(Tenant& tenant) {
  tenant.name = name_of(tenant.pid);
  if (const auto uid = field(file_about(tenant.pid, "status").read(), "Uid:")) {
    tenant.user = user_name(*uid);
  }
}

}  // namespace vramgov
