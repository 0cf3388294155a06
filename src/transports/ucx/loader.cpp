#include <unistd.h>

#include <array>
#include <vector>

#include "base/module.hpp"
#include "transports/ucx/library.hpp"

namespace tilewire::ucx {
namespace {

// Left to itself, UCX takes SIGHUP and the signals of faults when it is loaded, and rewrites the
// code of mmap and its kin under the feet of other threads. Only the environment can stop that.
constexpr std::array kManners{"UCX_HANDLE_ERRORS=none", "UCX_DEBUG_SIGNO=0", "UCX_MEM_EVENTS=no",
                              "UCX_MEM_MMAP_HOOK_MODE=none"};

// Adds those behind the user's own variables while it lives. Unlike setenv, it frees no list that
// another thread's getenv may be reading.
class Manners {
 public:
  Manners() : before_(environ) {
    static auto& lists = *new std::vector<std::vector<char*>>;
    std::vector<char*>& list = lists.emplace_back();
    for (char** entry = before_; entry != nullptr && *entry != nullptr; ++entry) {
      list.push_back(*entry);
    }
    for (const char* entry : kManners) list.push_back(const_cast<char*>(entry));
    list.push_back(nullptr);
    environ = during_ = list.data();
  }
  Manners(const Manners&) = delete;
  Manners& operator=(const Manners&) = delete;
  ~Manners() {
    if (environ == during_) environ = before_;  // Otherwise someone has set a variable meanwhile.
  }

 private:
  char** before_;
  char** during_;
};

}  // namespace

Library& Library::get() {
  // One that throws is tried again.
  static auto* const library = [] {
    constexpr Module kModule{"libtilewire-ucx.so", kSymbol, kVersion, "UCX",
                             "UCX, which connects hosts (Debian's package is libucx0)"};
    const Manners manners;
    return static_cast<Library*>(kModule.load());
  }();
  return *library;
}

}  // namespace tilewire::ucx
