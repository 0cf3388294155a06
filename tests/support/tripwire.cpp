#include "support/tripwire.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <stdexcept>

#include "support/system.hpp"

namespace tilewire::test {
namespace {

char* page = nullptr;
std::function<void()> on_trip;

void trip(int /*signal*/) {
  on_trip();
  mprotect(page, getpagesize(), PROT_READ | PROT_WRITE);
}

}  // namespace

void set_tripwire(const tw_matrix& matrix, std::function<void()> action) {
  const int page_bytes = getpagesize();
  const int64_t half = matrix.rows * matrix.row_stride / 2;
  if (half < page_bytes) throw std::logic_error("a tripwire needs a matrix of two pages or more");
  page = static_cast<char*>(matrix.data) + half;
  page -= reinterpret_cast<uintptr_t>(page) % page_bytes;
  on_trip = std::move(action);

  struct sigaction handler{};
  handler.sa_handler = trip;
  handler.sa_flags = static_cast<int>(SA_RESETHAND);  // A second fault is a real one.
  must(sigaction(SIGSEGV, &handler, nullptr), "sigaction");
  must(mprotect(page, page_bytes, PROT_NONE), "mprotect");
}

}  // namespace tilewire::test
