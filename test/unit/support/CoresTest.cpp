#include "support/Cores.h"

#include "support/Files.h"
#include "test/sim/Fixtures.h"

#include <gtest/gtest.h>

namespace neb {
namespace {

using sim::must;

/// A process's folder in /proc, and the control groups that it names.
class CoreQuota : public testing::Test {
protected:
  void write(const std::string &name, const std::string &text) {
    must(createFolder((folder / name).parent_path()));
    must(writeFile(folder / name, text));
  }

  void mount(const std::string &root, const std::string &kind) {
    write("mountinfo", fmt::format("21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                                   "30 21 0:26 {} {} rw shared:4 - {}\n",
                                   root, (folder / "groups").string(), kind));
  }

  sim::ScratchFolder folder;
};

TEST_F(CoreQuota, IsTheLeastOfAGroupAndThoseAboveIt) {
  mount("/", "cgroup2 cgroup2 rw");
  write("cgroup", "0::/pod/container\n");
  write("groups/pod/container/cpu.max", "max 100000\n");
  EXPECT_EQ(coreQuota(folder.path), std::nullopt);
  write("groups/pod/container/cpu.max", "850000 100000\n");
  EXPECT_EQ(coreQuota(folder.path), 8);
  write("groups/pod/cpu.max", "200000 50000\n");
  EXPECT_EQ(coreQuota(folder.path), 4);
  write("groups/cpu.max", "10000 100000\n");
  EXPECT_EQ(coreQuota(folder.path), 1);
}

TEST_F(CoreQuota, IsFoundInTheFirstVersionWhereOnlyTheContainersGroupIsMounted) {
  mount("/docker/7f3a", "cgroup cgroup rw,cpu,cpuacct");
  write("cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/7f3a\n0::/\n");
  write("groups/cpu.cfs_period_us", "100000\n");
  write("groups/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(coreQuota(folder.path), std::nullopt);
  write("groups/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(coreQuota(folder.path), 3);
}

} // namespace
} // namespace neb
