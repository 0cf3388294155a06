// What tests ask of the operating system and of their own environment.
#pragma once

#include <chrono>
#include <cstddef>
#include <string>
#include <vector>

#include "tilewire.hpp"

namespace tilewire::test {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

inline constexpr size_t kKiB = size_t{1} << 10;
inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr size_t kGiB = size_t{1} << 30;

#ifdef TILEWIRE_TEST_SANITIZED
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

// Whether TILEWIRE_TEST_FULL=1 asks for the long form of each test.
bool full();
inline int repeats(int quick_form, int full_form) { return full() ? full_form : quick_form; }

// A promised delay in milliseconds: as it is in the full form, and otherwise with room for a busy
// machine.
inline double allowance_ms(double promise_ms) {
  return full() && !kSanitized ? promise_ms : 20 * promise_ms;
}

inline double ms_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// Returns the `result` of a system call, or throws if it is negative.
int must(int result, const char* call);

void set_variable(const std::string& name, const std::string& value);

std::string read_file(const std::string& path);
[[nodiscard]] bool write_file(const std::string& path, const std::string& text);

// The names in a directory, sorted.
std::vector<std::string> list_directory(const std::string& path);

// A field of /proc/self/status that is given in kB, such as "VmSize", in bytes.
size_t status_bytes(const std::string& field);

// What this process has used, over all its threads.
double cpu_ms();

// What the library says of this machine.
tw_machine_info machine();

// The cores in this thread's affinity mask.
std::vector<int> allowed_cores();
void bind_to(const std::vector<int>& cores);

// Anonymous pages. `sharing` is MAP_SHARED or MAP_PRIVATE.
class Mapping {
 public:
  Mapping(size_t bytes, int sharing);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] void* data() const { return data_; }

 private:
  void* data_;
  size_t bytes_;
};

}  // namespace tilewire::test
