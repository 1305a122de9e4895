#include "sandbox/calls/rules.h"

#include <sys/syscall.h>

#include <algorithm>

#include "sandbox/calls/numbers.h"

namespace vramgov::sandbox {

void SandboxState::block(const std::string& address, int error) {
  const bool known = std::find(blocked.begin(), blocked.end(), address) != blocked.end();
  if (!known && blocked.size() < kMostReported) blocked.push_back(address);
  throw Failure(error);
}

std::vector<Rule> all_rules() {
  std::vector<Rule> rules;
  for (const auto& part : {reading_rules(), writing_rules(), socket_rules(), signal_rules()}) {
    rules.insert(rules.end(), part.begin(), part.end());
  }
  const auto refuse = [&](int error, std::initializer_list<long> numbers) {
    for (const long number : numbers) rules.push_back({.number = number, .error = error});
  };
  // Ways around the rules. Programs know that a kernel may lack them, and fall back.
  refuse(ENOSYS, {kIoUringSetup, kIoUringEnter, kIoUringRegister, kOpenat2, SYS_name_to_handle_at,
                  SYS_open_by_handle_at, SYS_fanotify_init, SYS_mq_open, SYS_mq_unlink, SYS_add_key,
                  SYS_request_key, SYS_keyctl});
  // Paths would no longer mean the same to the command and the supervisor.
  refuse(EPERM, {SYS_chroot, SYS_pivot_root, SYS_mount, SYS_umount2, SYS_setns, SYS_unshare,
                 kOpenTree, kMoveMount, kFsopen, kFsconfig, kFsmount, kFspick, kMountSetattr});
  // Other processes, and the machine as a whole.
  refuse(EPERM, {SYS_ptrace, SYS_process_vm_writev, kPidfdGetfd, SYS_acct, SYS_swapon, SYS_swapoff,
                 SYS_quotactl, kQuotactlFd, SYS_reboot, SYS_kexec_load, SYS_kexec_file_load,
                 SYS_init_module, SYS_finit_module, SYS_delete_module, SYS_bpf, SYS_sethostname,
                 SYS_setdomainname, SYS_settimeofday, SYS_clock_settime});
  return rules;
}

}  // namespace vramgov::sandbox
