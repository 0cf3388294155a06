#include "transports/shm/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>

#include "base/error.hpp"
#include "base/machine.hpp"

namespace tilewire::shm {
namespace {

// Makes a huge page whatever shmem_enabled says. Linux 6.1 has it; older C libraries lack the name.
constexpr int kMadviseCollapse = 25;

// The addresses that one communicator may take: a 64th of the usual 47 bits, so that many fit.
constexpr size_t kAddressBudget = size_t{1} << 41;

// Other ranks reserve pages at the same time, so what is available is asked again this often.
constexpr size_t kRecheckBytes = size_t{64} << 20;

size_t soft_limit(decltype(RLIMIT_AS) resource) {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

bool allocate(const Fd& segment, int mode, size_t offset, size_t bytes) {
  return TEMP_FAILURE_RETRY(fallocate(segment.get(), mode, static_cast<off_t>(offset),
                                      static_cast<off_t>(bytes))) == 0;
}

}  // namespace

Mapping::~Mapping() {
  if (bytes_ != 0) munmap(data_, bytes_);
}

void Mapping::withhold_from_children() const { madvise(data_, bytes_, MADV_DONTFORK); }

Mapping Mapping::take_front(size_t bytes) {
  bytes_ -= bytes;
  return {std::exchange(data_, data_ + bytes), bytes};
}

size_t affordable_bytes(size_t wanted, size_t ranks) {
  const size_t addresses = std::min(kAddressBudget, soft_limit(RLIMIT_AS) / 4);
  return std::min({wanted, addresses / ranks, soft_limit(RLIMIT_FSIZE)}) / kChunkBytes *
         kChunkBytes;
}

Fd create_segment(size_t bytes) {
  Fd segment = Fd::open("create shared memory",
                        [] { return memfd_create("tilewire", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (ftruncate(segment.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(segment.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) {
    fail_errno("size shared memory");
  }
  return segment;
}

std::vector<Mapping> map_segments(std::span<const int> segments, size_t bytes) {
  const size_t total = (segments.size() * bytes) + kChunkBytes;
  void* start = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    fail_errno(fmt::format("reserve {} MiB of addresses (see ulimit -v and TILEWIRE_MEMORY_LIMIT)",
                           total >> 20));
  }
  Mapping rest(static_cast<char*>(start), total);
  rest.take_front(-reinterpret_cast<uintptr_t>(start) % kChunkBytes);
  std::vector<Mapping> mappings;
  for (const int segment : segments) {
    char* data = mappings.emplace_back(rest.take_front(bytes)).data();
    constexpr int kAccess = PROT_READ | PROT_WRITE;
    if (segment < 0
            ? mprotect(data, 1, kAccess) != 0
            : mmap(data, bytes, kAccess, MAP_SHARED | MAP_FIXED, segment, 0) == MAP_FAILED) {
      fail_errno("map shared memory");
    }
    madvise(data, bytes, MADV_DONTDUMP);  // A core dump would fill in every hole.
  }
  return mappings;
}

void reserve_pages(const Fd& segment, const Mapping& mapping, size_t offset, size_t bytes) {
  try {
    // A chunk at a time: some kernels undo an fallocate that a signal interrupts.
    for (size_t done = 0; done < bytes; done += kChunkBytes) {
      // Linux grants shared memory that it does not have, and then kills a process.
      if (done % kRecheckBytes == 0) {
        if (const size_t available = machine::available_bytes(); bytes - done > available) {
          fail(TW_OUT_OF_MEMORY, "needs {} MiB more shared memory, but the system has only {} MiB",
               bytes >> 20, (done + available) >> 20);
        }
      }
      // Collapsing a single page fills the rest of the chunk, with nothing to copy.
      const size_t chunk = offset + done;
      if (allocate(segment, 0, chunk, 1) &&
          madvise(mapping.data() + chunk, kChunkBytes, kMadviseCollapse) == 0) {
        continue;
      }
      if (!allocate(segment, 0, chunk, kChunkBytes)) fail_errno("reserve shared memory");
    }
  } catch (...) {
    release_pages(segment, offset, bytes);
    throw;
  }
}

void release_pages(const Fd& segment, size_t offset, size_t bytes) noexcept {
  allocate(segment, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

}  // namespace tilewire::shm
