#include "journal/remote.h"

#include <atomic>
#include <limits>
#include <random>
#include <tuple>

#include "os/local_socket.h"
#include "os/process.h"
#include "os/process_list.h"

namespace vramgov::journal {
namespace {

// A message is this number and then each setting.
constexpr std::int64_t kProtocol = 1;
constexpr std::int64_t kUnchanged = std::numeric_limits<std::int64_t>::min();
constexpr double kJobPatienceSeconds = 1;
constexpr double kCallerPatienceSeconds = 5;

void send(const LocalSocket& socket, const Change& change) {
  std::vector<std::int64_t> numbers = {kProtocol};
  for (const auto& value : change) numbers.push_back(value.value_or(kUnchanged));
  socket.send(numbers);
}

Change receive(const LocalSocket& socket, double patience_seconds) {
  const std::vector<std::int64_t> numbers = socket.receive(patience_seconds).numbers;
  if (numbers.size() != kSettings + 1 || numbers.front() != kProtocol) {
    throw Error("The job runs another version of vramgov. Use that version's `vramgov set`.");
  }
  Change change;
  for (std::size_t i = 0; i < kSettings; ++i) {
    if (numbers[i + 1] != kUnchanged) change.at(i) = numbers[i + 1];
  }
  return change;
}

// A caller that has given up on a suspended job has said that nothing changed, so the job makes
// sure that it is still there.
void answer(const LocalSocket& caller, const Listener::Handler& handler) try {
  send(caller, {});
  const Change asked = receive(caller, kJobPatienceSeconds);
  validate(asked);
  send(caller, handler(asked));
} catch (const std::exception&) {
  return;
}

}  // namespace

struct Listener::State {
  std::optional<LocalSocket> socket;
  std::unique_ptr<std::thread> thread;
  std::atomic<bool> is_stopping = false;
  ForkSafeMutex forks{{.in_child = [this] {
    socket.reset();
    std::ignore = thread.release();
  }}};
};

Listener::Listener() : state_(std::make_unique<State>()) {
  std::random_device random;
  address_ = "set/" + std::to_string(random()) + "-" + std::to_string(random());
  try {
    state_->socket = LocalSocket::listen(address_);
  } catch (const Error&) {
    address_.clear();  // a sandbox may forbid sockets, and the journal needs none
  }
}

void Listener::start(Handler handler) {
  if (!state_->socket) return;
  state_->thread = std::make_unique<std::thread>(start_background_thread(
      [&state = *state_, &socket = *state_->socket, handle = std::move(handler)] {
        while (!state.is_stopping) {
          wait_for_any({&socket.descriptor()}, 60);
          if (state.is_stopping) return;
          const auto caller = socket.accept();
          // A call that cannot be taken, as with too many open files, must not make this spin.
          caller ? answer(*caller, handle) : wait_for_any({}, 0.05);
        }
      }));
}

Listener::~Listener() {
  if (!state_->thread || !state_->socket) return;
  state_->is_stopping = true;
  state_->socket->shut();
  state_->thread->join();
}

Change ask(const Recipient& job, const Change& change) {
  validate(change);
  if (job.uid != own_uid()) {
    throw Error("The job belongs to " + user_name(job.uid) + ", and only its owner may change it.");
  }
  const auto socket = LocalSocket::connect(job.address);
  if (!socket) {
    throw Error(job.host == host_name()
                    ? "Cannot reach the job. If it is in a container, run this command there."
                    : "The job runs on " + job.host + ". Run this command there.");
  }
  receive(*socket, kCallerPatienceSeconds);
  send(*socket, change);
  return receive(*socket, kCallerPatienceSeconds);
}

}  // namespace vramgov::journal
