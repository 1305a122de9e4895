#include "sandbox/trace/filter.h"

#include <linux/seccomp.h>
#include <sys/prctl.h>

#include <cerrno>
#include <cstddef>

namespace vramgov::sandbox {
namespace {

// set_mempolicy_home_node, of Linux 5.17. A later call might take a path, and x32's are higher too.
constexpr std::uint32_t kLastKnownCall = 450;

sock_filter load(std::size_t offset) {
  return BPF_STMT(BPF_LD | BPF_W | BPF_ABS, static_cast<std::uint32_t>(offset));
}

sock_filter give(std::uint32_t verdict) { return BPF_STMT(BPF_RET | BPF_K, verdict); }

sock_filter jump(std::uint16_t test, std::uint32_t value, std::size_t if_so, std::size_t if_not) {
  return BPF_JUMP(static_cast<std::uint16_t>(BPF_JMP | test | BPF_K), value,
                  static_cast<std::uint8_t>(if_so), static_cast<std::uint8_t>(if_not));
}

std::vector<sock_filter> verdict_of(const Rule& rule) {
  const sock_filter verdict =
      give(rule.handle != nullptr ? SECCOMP_RET_TRACE : SECCOMP_RET_ERRNO | rule.error);
  const Exemption& free = rule.unless;
  if (free.mask == 0) return {verdict};
  // Both architectures keep an argument's low half first.
  return {load(offsetof(seccomp_data, args) + free.argument * sizeof(Word)),
          BPF_STMT(BPF_ALU | BPF_AND | BPF_K, free.mask), jump(BPF_JEQ, free.value, 0, 1),
          give(SECCOMP_RET_ALLOW), verdict};
}

}  // namespace

std::vector<sock_filter> make_filter(const std::vector<Rule>& rules) {
  const sock_filter unknown = give(SECCOMP_RET_ERRNO | ENOSYS);
  std::vector<sock_filter> filter = {
      load(offsetof(seccomp_data, arch)), jump(BPF_JEQ, Registers::kArchitecture, 1, 0), unknown,
      load(offsetof(seccomp_data, nr)),   jump(BPF_JGT, kLastKnownCall, 0, 1),           unknown};
  for (const Rule& rule : rules) {
    const std::vector<sock_filter> verdict = verdict_of(rule);
    filter.push_back(jump(BPF_JEQ, rule.number, 0, verdict.size()));
    filter.insert(filter.end(), verdict.begin(), verdict.end());
  }
  filter.push_back(give(SECCOMP_RET_ALLOW));
  return filter;
}

bool install_filter(std::vector<sock_filter> filter) {
  const sock_fprog program{static_cast<unsigned short>(filter.size()), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

}  // namespace vramgov::sandbox
