// Holding memory for a job that starts later, and handing it over.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "memory/reservation.h"
#include "os/local_socket.h"

namespace vramgov {

// A scope says who may take the memory. This one is for any of the user's jobs.
inline constexpr const char* kAnyJob = "hold";

// The memory is always someone's: a job has its own handle before the holder lets go of one.
// Not thread-safe.
class Holder {
 public:
  Holder(std::string scope, std::vector<std::unique_ptr<Device>> devices);
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;

  // Reserves this much on each device. If it throws, nothing is held.
  void take(const Request& request, const Pause& pause);
  // Like `take`, but counts what the user's `vramgov hold` processes have already.
  void top_up(const Request& request, const Pause& pause);
  // Serves jobs' requests. Returns after one request, a signal, `wake` or the timeout.
  void serve(double seconds, const Descriptor& wake = Descriptor());

  const std::vector<std::unique_ptr<Device>>& devices() const { return devices_; }
  // "6.00 GiB on cuda:0"; empty if nothing is left.
  std::string holdings() const;

 private:
  void take_each(Request request, const Pause& pause, bool topping_up);

  std::string scope_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<std::pair<Device*, LocalSocket>> listeners_;
};

// What one `vramgov hold` has of a device. It is unknown if that is suspended or busy.
struct Hold {
  int pid = 0;
  std::optional<Bytes> bytes;
};

// This user's holds on the device with that identity.
std::vector<Hold> list_holds(const std::string& identity);

// The job's side. They throw Error if a holder fails them.

// A job needs a context before it can take anything over, so holders give up theirs.
void ask_holders_to_make_way(const std::string& scope, const Device& device);
// Adds what the holders have to the device's reservation, up to its budget.
void take_from_holders(const std::string& scope, Device& device);

}  // namespace vramgov
