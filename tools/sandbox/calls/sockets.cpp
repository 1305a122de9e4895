// Calls that name a socket's address.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "sandbox/calls/paths.h"
#include "sandbox/files/processes.h"

namespace vramgov::sandbox {
namespace {

constexpr std::size_t kPathAt = offsetof(sockaddr_un, sun_path);

struct Address {
  Address(const Syscall& call, Word where, Word bytes) : length(static_cast<socklen_t>(bytes)) {
    if (length > sizeof storage) throw Failure(EINVAL);
    if (length > 0) call.read(where, &storage, length);
  }

  template <class Form>
  const Form& as() const {
    return reinterpret_cast<const Form&>(storage);
  }
  // Of a Unix socket. An abstract name starts with NUL.
  std::string name() const {
    if (storage.ss_family != AF_UNIX || length <= kPathAt) return {};
    return std::string(bytes_of(storage).substr(kPathAt, length - kPathAt));
  }
  std::string path() const {
    const std::string whole = name();
    return whole.substr(0, whole.find('\0'));
  }

  sockaddr_storage storage{};
  socklen_t length;
};

// The copy's paths are often too long for an address, so they go through a folder that we hold.
sockaddr_un address_of(SandboxState& sandbox, std::string host) {
  sockaddr_un address{AF_UNIX, {}};
  if (host.size() >= sizeof address.sun_path) {
    const std::string folder = parent_of(host);
    Descriptor opened(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    struct stat status{};
    checked(fstat(opened.get(), &status));
    const auto held = sandbox.socket_folders.try_emplace(status.st_ino, std::move(opened)).first;
    host = joined(descriptor_link(getpid(), held->second.get()), name_of(host));
  }
  if (host.size() >= sizeof address.sun_path) throw Failure(ENAMETOOLONG);
  std::memcpy(address.sun_path, host.c_str(), host.size() + 1);
  return address;
}

void require_inside(SandboxState& sandbox, Receiver receiver, const std::string& address) {
  if (receiver == Receiver::nobody) throw Failure(ECONNREFUSED);
  if (receiver == Receiver::outside) sandbox.block(address, ECONNREFUSED);
  if (receiver == Receiver::other_machine) sandbox.block(address, ENETUNREACH);
}

// Throws if the command may not send to `address`. Returns another one if it must use that.
std::optional<sockaddr_un> route(SandboxState& sandbox, const Syscall& call, const Address& address,
                                 bool connecting = false) {
  if (const std::string path = address.path(); !path.empty()) {
    const Place place =
        sandbox.files.resolver().resolve(call.thread(), AT_FDCWD, path, Follow::always);
    if (!place.exists()) throw Failure(ENOENT);
    if (!place.is(S_IFSOCK)) throw Failure(ECONNREFUSED);
    const bool ours = place.area == Area::copy || place.area == Area::shared;
    if (!ours && !sandbox.online) sandbox.block(path, ECONNREFUSED);
    return place.detour ? std::optional(address_of(sandbox, place.host)) : std::nullopt;
  }
  if (sandbox.online || address.length == 0) return std::nullopt;
  // Sending gives a socket an address, at which it may get an answer.
  sandbox.network.claim(call.thread(), call.integer(0));
  const int family = address.storage.ss_family;
  // No family means to disconnect, but UDP sends to such an address as to one of IPv4.
  if (family == AF_INET || family == AF_INET6 || (family == AF_UNSPEC && !connecting)) {
    const Endpoint endpoint = family == AF_INET6 ? Endpoint::of(address.as<sockaddr_in6>())
                                                 : Endpoint::of(address.as<sockaddr_in>());
    require_inside(sandbox, sandbox.network.receiver(endpoint), endpoint.text());
  } else if (std::string name = address.name(); !name.empty()) {
    std::replace(name.begin(), name.end(), '\0', '@');
    require_inside(sandbox, sandbox.network.abstract_receiver(name), name);
  }
  return std::nullopt;
}

void set_address(Syscall& call, int index, const sockaddr_un& address) {
  call.set(index, call.stage(bytes_of(address)));
  call.set(index + 1, sizeof address);
}

void reach(SandboxState& sandbox, Syscall& call, int index, bool connecting) {
  if (call.word(index) == 0) return;
  const Address address(call, call.word(index), call.word(index + 1));
  if (const auto other = route(sandbox, call, address, connecting))
    set_address(call, index, *other);
}

std::optional<sockaddr_un> route(SandboxState& sandbox, const Syscall& call,
                                 const msghdr& message) {
  if (message.msg_name == nullptr) return std::nullopt;
  const Address address(call, reinterpret_cast<Word>(message.msg_name), message.msg_namelen);
  return route(sandbox, call, address);
}

void send_message(SandboxState& sandbox, Syscall& call) {
  msghdr message{};
  call.read(call.word(1), &message, sizeof message);
  if (const auto other = route(sandbox, call, message)) {
    message.msg_name = reinterpret_cast<void*>(call.stage(bytes_of(*other)));
    message.msg_namelen = sizeof *other;
    call.set(1, call.stage(bytes_of(message)));
  }
}

void send_messages(SandboxState& sandbox, Syscall& call) {
  const Word count = std::min<Word>(static_cast<unsigned>(call.word(2)), UIO_MAXIOV);
  for (Word index = 0; index < count; ++index) {
    msghdr message{};
    call.read(call.word(1) + index * sizeof(mmsghdr), &message, sizeof message);
    // The kernel writes into these headers, so a copy will not do. Callers fall back to sendmsg.
    if (route(sandbox, call, message)) throw Failure(ENOSYS);
  }
}

void bind_address(SandboxState& sandbox, Syscall& call) {
  sandbox.network.claim(call.thread(), call.integer(0));
  const std::string path = Address(call, call.word(1), call.word(2)).path();
  if (path.empty()) return;
  const Place place =
      sandbox.files.resolver().resolve(call.thread(), AT_FDCWD, path, Follow::never);
  if (place.exists()) throw Failure(EADDRINUSE);
  set_address(call, 1, address_of(sandbox, sandbox.files.to_create(place)));
}

void make_socket(SandboxState& sandbox, Syscall& call) {
  const int family = call.integer(0);
  if (sandbox.online || family == AF_UNIX || family == AF_NETLINK) return;
  if (family != AF_INET && family != AF_INET6) throw Failure(EAFNOSUPPORT);
  const int protocol = call.integer(2);
  const bool usual = protocol == 0 || protocol == IPPROTO_TCP || protocol == IPPROTO_UDP;
  if (!usual) throw Failure(EPROTONOSUPPORT);
}

// A length of zero means that no address is given, as by send.
constexpr Exemption kWithoutAddress{5, 0xffff'ffff, 0};

}  // namespace

std::vector<Rule> socket_rules() {
  return {
      {SYS_socket, make_socket},
      {SYS_bind, bind_address},
      {SYS_listen, [](SandboxState& w, Syscall& c) { w.network.claim(c.thread(), c.integer(0)); }},
      {SYS_connect, [](SandboxState& w, Syscall& c) { reach(w, c, 1, true); }},
      {SYS_sendto, [](SandboxState& w, Syscall& c) { reach(w, c, 4, false); }, kWithoutAddress},
      {SYS_sendmsg, send_message},
      {SYS_sendmmsg, send_messages},
  };
}

}  // namespace vramgov::sandbox
