#include "base/machine.hpp"

#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "base/text.hpp"

namespace tilewire::machine {
namespace {

// The words of a file of the kernel's; none if it is absent.
std::vector<std::string> words_of(const std::string& path) {
  std::vector<std::string> words;
  std::ifstream file(path);
  for (std::string word; file >> word;) words.push_back(word);
  return words;
}

// Nothing for "max" and "-1", which is how cgroups say that there is no limit.
std::optional<uint64_t> number_in(const std::string& path, size_t position = 0) {
  const auto words = words_of(path);
  return position < words.size() ? parse_number<uint64_t>(words[position]) : std::nullopt;
}

std::optional<uint64_t> number_after(const std::string& path, std::string_view key) {
  const auto words = words_of(path);
  const auto found = std::ranges::find(words, key);
  return words.end() - found < 2 ? std::nullopt : parse_number<uint64_t>(found[1]);
}

struct Cgroup {
  std::string folder;
  bool unified;  // version 2
};

// This process's cgroups for one controller, with all their ancestors.
std::vector<Cgroup> cgroups(const std::string& controller) {
  std::vector<Cgroup> found;
  std::ifstream file("/proc/self/cgroup");
  for (std::string id, list, path;
       getline(file, id, ':') && getline(file, list, ':') && getline(file, path);) {
    const bool unified = list.empty();
    if (!unified && !("," + list + ",").contains("," + controller + ",")) continue;
    const std::string mount = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/" + controller;
    for (; path.size() > 1; path.resize(path.rfind('/'))) {
      found.push_back({mount + path + "/", unified});
    }
    found.push_back({mount + "/", unified});
  }
  return found;
}

std::optional<uint64_t> memory_limit(const Cgroup& group) {
  return number_in(group.folder + (group.unified ? "memory.max" : "memory.limit_in_bytes"));
}

// What a cgroup holds and could not reclaim.
uint64_t memory_held(const Cgroup& group) {
  const auto used =
      number_in(group.folder + (group.unified ? "memory.current" : "memory.usage_in_bytes"));
  const std::string prefix = group.unified ? "" : "total_";
  uint64_t files = 0;
  for (const char* list : {"active_file", "inactive_file"}) {
    files += number_after(group.folder + "memory.stat", prefix + list).value_or(0);
  }
  return std::max(used.value_or(0), files) - files;
}

uint64_t physical_bytes() {
  return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

}  // namespace

CoreSet cores() {
  std::array<cpu_set_t, CoreSet().size() / CPU_SETSIZE> mask{};
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) fail_errno("read the CPU affinity");
  CoreSet result;
  for (size_t core = 0; core < result.size(); ++core) {
    result[core] = CPU_ISSET_S(core, sizeof(mask), mask.data());
  }
  return result;
}

double core_quota() {
  double tightest = 0;
  for (const auto& [folder, unified] : cgroups("cpu")) {
    const auto quota = number_in(folder + (unified ? "cpu.max" : "cpu.cfs_quota_us"));
    if (!quota) continue;
    const auto period =
        unified ? number_in(folder + "cpu.max", 1) : number_in(folder + "cpu.cfs_period_us");
    if (!period) continue;
    const double share = static_cast<double>(*quota) / static_cast<double>(*period);
    if (tightest == 0 || share < tightest) tightest = share;
  }
  return tightest;
}

uint64_t memory_bytes() {
  uint64_t bytes = physical_bytes();
  for (const Cgroup& group : cgroups("memory")) {
    bytes = std::min(bytes, memory_limit(group).value_or(bytes));
  }
  return bytes;
}

uint64_t available_bytes() {
  const uint64_t physical = physical_bytes();
  uint64_t bytes = number_after("/proc/meminfo", "MemAvailable:").value_or(physical >> 10) << 10;
  for (const Cgroup& group : cgroups("memory")) {
    const uint64_t limit = memory_limit(group).value_or(physical);
    if (limit < physical) bytes = std::min(bytes, limit - std::min(limit, memory_held(group)));
  }
  return bytes;
}

Cache last_level_cache() {
  // sysconf reports the sum over a whole socket on CPUs with several, so ask sysfs.
  Cache cache{uint64_t{2} << 20, 1};
  for (int index = 0;; ++index) {
    const std::string folder = fmt::format("/sys/devices/system/cpu/cpu0/cache/index{}/", index);
    uint64_t kibibytes = 0;
    std::string mask;
    if (!(std::ifstream(folder + "size") >> kibibytes)) return cache;
    std::ifstream(folder + "shared_cpu_map") >> mask;
    unsigned sharers = 0;
    for (const char& digit : mask) {
      unsigned bits = 0;
      std::from_chars(&digit, &digit + 1, bits, 16);  // Commas count as 0.
      sharers += std::popcount(bits);
    }
    cache = {kibibytes << 10, std::max(1U, sharers)};
  }
}

Digest kernel_id() {
  std::ifstream file("/proc/sys/kernel/random/boot_id");
  // A system that hides the file hides it from every rank. A shortage hits one, which would then
  // pass for another host.
  if (!file && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
    fail_errno("identify this host");
  std::string boot;
  file >> boot;
  return digest(boot);
}

Digest host_id() {
  struct stat network{};
  stat("/proc/thread-self/ns/net", &network);
  return derive(kernel_id(), std::to_string(network.st_ino));
}

}  // namespace tilewire::machine
