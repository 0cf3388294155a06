#include "support/system.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <system_error>

namespace tilewire::test {

bool full() {
  const char* value = std::getenv("TILEWIRE_TEST_FULL");  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && std::string_view(value) == "1";
}

int must(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

void set_variable(const std::string& name, const std::string& value) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): ranks set their variables before they have threads
  must(setenv(name.c_str(), value.c_str(), 1), "setenv");
}

std::string read_file(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

bool write_file(const std::string& path, const std::string& text) {
  return static_cast<bool>(std::ofstream(path) << text << std::flush);
}

std::vector<std::string> list_directory(const std::string& path) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

size_t status_bytes(const std::string& field) {
  const std::string status = read_file("/proc/self/status");
  return std::stoul(status.substr(status.find(field + ":") + field.size() + 1)) * kKiB;
}

double cpu_ms() { return 1e3 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

tw_machine_info machine() {
  auto info = sized<tw_machine_info>();
  throw_if_failed(tw_describe_machine(&info));
  return info;
}

std::vector<int> allowed_cores() {
  cpu_set_t set;
  must(sched_getaffinity(0, sizeof(set), &set), "sched_getaffinity");
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

void bind_to(const std::vector<int>& cores) {
  cpu_set_t set{};
  for (const int core : cores) CPU_SET(core, &set);
  must(sched_setaffinity(0, sizeof(set), &set), "sched_setaffinity");
}

Mapping::Mapping(size_t bytes, int sharing)
    : data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0)),
      bytes_(bytes) {
  must(data_ == MAP_FAILED ? -1 : 0, "mmap");
}

Mapping::~Mapping() { munmap(data_, bytes_); }

}  // namespace tilewire::test
