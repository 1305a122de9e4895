#include "os/host_sensor.h"

#include <unistd.h>

#include "base/error.h"
#include "check.h"
#include "fake_root.h"
#include "os/process.h"

using namespace vramgov;

namespace {

std::string mib(Bytes count) { return std::to_string(count * kMiB) + "\n"; }

// 512 GiB, of which we hold 500 MiB and others 100 GiB.
struct LargeHost : FakeRoot {
  LargeHost(const std::string& memberships, const std::string& mounts) {
    write_meminfo(512 * kGiB, 400 * kGiB, 100 * kGiB + 500 * kMiB);
    write_own(500 * kMiB);
    write("/proc/self/cgroup", memberships);
    write("/proc/self/mountinfo", "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts);
  }
};

constexpr const char* kUnified = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";

}  // namespace

TEST(without_a_limit_the_machine_rules) {
  const LargeHost root("0::/job\n", kUnified);
  root.write("/sys/fs/cgroup/job/memory.max", "max\n");
  HostSensor sensor(root.path());
  HostReading reading = sensor.read();
  CHECK(reading.available_bytes == 400 * kGiB && reading.neighbour_bytes == 100 * kGiB);
  CHECK(reading.keep_free_bytes == kGiB);

  root.write_meminfo(kGiB, 400 * kMiB, 520 * kMiB);
  reading = sensor.read();
  CHECK(reading.neighbour_bytes == 0 && reading.keep_free_bytes == 64 * kMiB);
}

TEST(version_2_counts_page_cache_as_available_but_not_shared_memory) {
  const LargeHost root("0::/\n", kUnified);
  root.write("/sys/fs/cgroup/memory.max", mib(2000));
  root.write("/sys/fs/cgroup/memory.current", mib(1900));
  root.write("/sys/fs/cgroup/memory.stat", "anon_thp 5\nanon " + mib(500) + "file " + mib(1400) +
                                               "shmem " + mib(20) + "inactive_file " + mib(1000) +
                                               "active_file " + mib(380));
  HostSensor sensor(root.path());
  const HostReading reading = sensor.read();
  CHECK(reading.available_bytes == 1480 * kMiB && reading.keep_free_bytes == 100 * kMiB);
  CHECK(reading.neighbour_bytes == 0);  // those outside the group hold nothing that we could have

  root.write_meminfo(512 * kGiB, 100 * kMiB, 511 * kGiB);
  CHECK(sensor.read().available_bytes == 100 * kMiB);
  CHECK(sensor.read().neighbour_bytes == 1380 * kMiB);
}

TEST(the_tightest_ancestor_rules_and_limits_may_change) {
  const LargeHost root("0::/pod/job\n", kUnified);
  root.write("/sys/fs/cgroup/pod/job/memory.max", mib(4000));
  root.write("/sys/fs/cgroup/pod/job/memory.high", "max\n");
  root.write("/sys/fs/cgroup/pod/job/memory.current", mib(500));
  root.write("/sys/fs/cgroup/pod/job/memory.stat", "anon " + mib(500));
  root.write("/sys/fs/cgroup/pod/memory.max", mib(8000));
  root.write("/sys/fs/cgroup/pod/memory.current", mib(7000));
  root.write("/sys/fs/cgroup/pod/memory.stat", "anon " + mib(7000));
  HostSensor sensor(root.path());
  CHECK(sensor.read().available_bytes == 1000 * kMiB);
  CHECK(sensor.read().neighbour_bytes == 2500 * kMiB);
  root.write("/sys/fs/cgroup/pod/job/memory.high", mib(400));
  CHECK(sensor.read().available_bytes == -100 * kMiB && sensor.read().neighbour_bytes == 0);
}

TEST(version_1_is_found_beside_version_2_and_under_a_mounted_subtree) {
  for (const std::string group : {"/docker/abc", "/docker/abc/job", "/elsewhere"}) {
    const LargeHost root("5:cpu:/other\n4:hugetlb,memory:" + group + "\n0::/\n",
                         std::string(kUnified) + "31 20 0:27 / /cpu rw - cgroup cgroup rw,cpu\n" +
                             "32 20 0:28 /docker/abc /my\\040groups rw - cgroup none rw,memory\n");
    root.write("/my groups/job/memory.limit_in_bytes", "9223372036854771712\n");
    root.write("/my groups/memory.limit_in_bytes", mib(2048));
    root.write("/my groups/memory.usage_in_bytes", mib(1548));
    root.write("/my groups/memory.stat",
               "inactive_file 0\ntotal_rss " + mib(1000) + "total_inactive_file " + mib(548));
    const HostReading reading = HostSensor(root.path()).read();
    CHECK(reading.available_bytes == 1048 * kMiB && reading.neighbour_bytes == 500 * kMiB);
  }
}

TEST(version_1_heeds_the_limit_of_an_ancestor_that_is_not_mounted) {
  const LargeHost root("4:memory:/task/job\n", "32 20 0:28 /task/job /m rw - cgroup none memory\n");
  root.write("/m/memory.limit_in_bytes", "9223372036854771712\n");
  root.write("/m/memory.usage_in_bytes", mib(500));
  root.write("/m/memory.stat", "hierarchical_memory_limit " + mib(2000));
  CHECK(HostSensor(root.path()).read().available_bytes == 1500 * kMiB);

  root.write("/m/memory.limit_in_bytes", mib(2000));  // its own, which may be raised
  HostSensor sensor(root.path());
  root.write("/m/memory.limit_in_bytes", mib(3000));
  CHECK(sensor.read().available_bytes == 2500 * kMiB);
}

TEST(a_node_without_memory_is_never_chosen) {
  const FakeRoot root;
  CHECK(usable_memory_node(-1, root.path()) == 0 && usable_memory_node(2, root.path()) == 2);
  root.write("/proc/self/status", "Mems_allowed:\t3a\nMems_allowed_list:\t1,3-5\nnext:\t0-9\n");
  for (const int node : {1, 3, 4, 5}) CHECK(usable_memory_node(node, root.path()) == node);
  for (const int node : {-1, 0, 2, 6}) CHECK(usable_memory_node(node, root.path()) == 1);
}

TEST(pages_on_per_cpu_lists_are_available) {
  const FakeRoot root;
  root.write_meminfo(8 * kGiB, 4 * kGiB, 3 * kGiB);
  root.write("/proc/zoneinfo", "    cpu: 0\n      count:    0\n");
  HostSensor sensor(root.path());
  CHECK(sensor.read().available_bytes == 4 * kGiB);
  const std::string list = "      count:  " + std::to_string(128 * kMiB / getpagesize()) + "\n";
  root.write_meminfo(8 * kGiB, 4 * kGiB, 3 * kGiB - 256 * kMiB);
  root.write("/proc/zoneinfo", "    cpu: 0\n" + list + "    cpu: 1\n" + list);
  CHECK(sensor.read().available_bytes == 4 * kGiB + 256 * kMiB);
}

TEST(an_unreadable_machine_is_an_error_and_not_zero) {
  const FakeRoot root;
  CHECK(check::throws<Error>([&] { HostSensor(root.path()).read(); }, "/proc/meminfo"));
}
