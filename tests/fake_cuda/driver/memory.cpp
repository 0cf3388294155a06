// Device memory. Its addresses lead nowhere, so a host that touches one crashes. The pages, of a
// memfd, lie a fixed distance above.
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "fake_cuda/driver/state.hpp"

// NOLINTBEGIN(performance-no-int-to-ptr): the driver's addresses and handles are integers

namespace tilewire::fake {
namespace {

constexpr size_t kSpaceBytes = size_t{4} << 30;  // Addresses are never reused.
constexpr size_t kGranule = size_t{2} << 20;
// New memory is not zero. Spoiling all of an arena would take longer than a test.
constexpr size_t kSpoiledBytes = size_t{128} << 10;
constexpr int kJunk = 0xA5;
constexpr int kNoPages = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Memory {
  int descriptor = -1;
  size_t bytes = 0;
  int gpu = 0;
  bool exportable = false;
};

struct Range {
  size_t bytes = 0;
  int gpu = -1;
  CUdeviceptr reservation = 0;
};

using Ranges = std::map<CUdeviceptr, Range*>;

struct Space {
  CUdeviceptr base = reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, (2 * kSpaceBytes) + kGranule, PROT_NONE, kNoPages, -1, 0));
  CUdeviceptr next = (base / kGranule + 1) * kGranule;
  Ranges reserved, mapped, allocated, pinned;
};

Space& space() {
  static auto* const kSpace = new Space;
  return *kSpace;
}

void* pages_of(CUdeviceptr address) { return reinterpret_cast<void*>(address + kSpaceBytes); }

// The range that holds all of these bytes, if any.
const Ranges::value_type* find(const Ranges& ranges, CUdeviceptr address, size_t bytes = 1) {
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return nullptr;
  --after;
  return address + bytes <= after->first + after->second->bytes ? &*after : nullptr;
}

const Ranges::value_type* find_device_memory(CUdeviceptr address, size_t bytes = 1) {
  const auto* mapped = find(space().mapped, address, bytes);
  return mapped != nullptr ? mapped : find(space().allocated, address, bytes);
}

void add(Ranges& ranges, const char* kind, CUdeviceptr address, const Range& range) {
  *(ranges[address] = make<Range>(kind)) = range;
}

Range& exactly(const Ranges& ranges, CUdeviceptr address) {
  require(ranges.contains(address), "no such range starts at this address");
  return *ranges.at(address);
}

void remove(Ranges& ranges, CUdeviceptr address) {
  release(ranges.at(address));
  ranges.erase(address);
}

void drop_pages(CUdeviceptr address, size_t bytes) {
  require(mmap(pages_of(address), bytes, PROT_NONE, kNoPages | MAP_FIXED, -1, 0) != MAP_FAILED,
          "the fake cannot drop pages");
}

CUdeviceptr take_addresses(size_t bytes) {
  const CUdeviceptr address = space().next;
  space().next += (bytes / kGranule + 1) * kGranule;
  require(space().next <= space().base + kSpaceBytes, "the fake has run out of addresses");
  return address;
}

Memory* memory_of(CUmemGenericAllocationHandle handle) { return reinterpret_cast<Memory*>(handle); }

CUmemGenericAllocationHandle handle_of(const Memory& memory) {
  return reinterpret_cast<CUmemGenericAllocationHandle>(&(*make<Memory>("memory") = memory));
}

// A host polls a counter by copying it, so one word is never torn.
void copy(void* target, const void* source, size_t bytes) {
  uint64_t word = 0;
  if (bytes == sizeof(word) && reinterpret_cast<uintptr_t>(source) % sizeof(word) == 0) {
    // Acquire: pairs with the release of a kernel's signal.
    word = __atomic_load_n(static_cast<const uint64_t*>(source), __ATOMIC_ACQUIRE);
    source = &word;
  }
  std::memcpy(target, source, bytes);
}

void write(CUstream stream, CUdeviceptr target, const std::string& bytes) {
  require(find_device_memory(target, bytes.size()) != nullptr, "the target is not device memory");
  enqueue(stream, {[=] { bytes.copy(static_cast<char*>(pages_of(target)), bytes.size()); },
                   {reinterpret_cast<void*>(target)}});
}

}  // namespace

void* contents(const void* address) {
  const auto number = reinterpret_cast<CUdeviceptr>(address);
  return number - space().base < kSpaceBytes ? pages_of(number) : const_cast<void*>(address);
}

}  // namespace tilewire::fake

using namespace tilewire::fake;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NVIDIA's are in another style

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return serve(__func__, kOfContext | kUnsafe, [&] {
    require(flags == 0 && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
            "the properties are wrong");
    require(bytes != 0 && bytes % kGranule == 0, "the size is no multiple of the granularity");
    const int gpu = properties->location.id;
    require_gpu(gpu);
    if (bytes > machine().memory_bytes) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    const int descriptor = memfd_create("fake-gpu", MFD_CLOEXEC);
    const std::string junk(kSpoiledBytes, static_cast<char>(kJunk));
    // A byte past the end tells an importer which GPU it is on.
    require(::write(descriptor, junk.data(), junk.size()) > 0 &&
                ftruncate(descriptor, static_cast<off_t>(bytes + gpu)) == 0,
            "the fake has no memory");
    *handle =
        handle_of({descriptor, bytes, gpu,
                   properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR});
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return serve(__func__, kOfContext | kUnsafe | kTakesEffect, [&] {
    release(memory_of(handle));
    close(memory_of(handle)->descriptor);
  });
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return serve(__func__, kOfContext, [&] {
    require(live(memory_of(handle)).exportable && flags == 0 &&
                type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            "the memory was not made for this kind of handle");
    *static_cast<int*>(descriptor) = dup(memory_of(handle)->descriptor);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  return serve(__func__, kOfContext | kUnsafe, [&] {
    const auto descriptor = static_cast<int>(reinterpret_cast<uintptr_t>(shared));
    struct stat file{};
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && fstat(descriptor, &file) == 0,
            "this is not a descriptor");
    const size_t gpu = file.st_size % kGranule;
    *handle = handle_of({dup(descriptor), file.st_size - gpu, static_cast<int>(gpu)});
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t alignment,
                             CUdeviceptr /*hint*/, unsigned long long flags) {
  return serve(__func__, kOfContext | kUnsafe, [&] {
    require(bytes != 0 && bytes % kGranule == 0 && alignment <= kGranule && flags == 0,
            "the size, alignment or flags are wrong");
    add(space().reserved, "addresses", *address = take_addresses(bytes), {bytes});
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  return serve(__func__, kOfContext | kUnsafe | kTakesEffect, [&] {
    require(exactly(space().reserved, address).bytes == bytes, "the size is not what was reserved");
    for (const auto& [start, range] : space().mapped) {
      require(range->reservation != address, "memory is still mapped there");
    }
    remove(space().reserved, address);
  });
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return serve(__func__, kOfContext | kUnsafe, [&] {
    const Memory& memory = live(memory_of(handle));
    require(address % kGranule == 0 && bytes == memory.bytes && offset == 0 && flags == 0,
            "the address, size, offset or flags are wrong");
    const auto* reservation = find(space().reserved, address, bytes);
    require(reservation != nullptr, "the addresses are not reserved");
    for (const auto& [start, range] : space().mapped) {
      require(start >= address + bytes || start + range->bytes <= address, "it is mapped already");
    }
    require(mmap(pages_of(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, memory.descriptor,
                 0) != MAP_FAILED,
            "the fake cannot map");
    add(space().mapped, "mapping", address, {bytes, memory.gpu, reservation->first});
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access,
                        size_t count) {
  return serve(__func__, kOfContext | kUnsafe, [&] {
    const Range& range = exactly(space().mapped, address);
    require(range.bytes == bytes && count == 1 &&
                access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            "the size or the description is wrong");
    require(access->location.id / machine().island == range.gpu / machine().island,
            "there is no peer access", CUDA_ERROR_INVALID_DEVICE);
    mprotect(pages_of(address), bytes, PROT_READ | PROT_WRITE);
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return serve(__func__, kOfContext | kUnsafe | kTakesEffect, [&] {
    const Range& range = exactly(space().mapped, address);
    require(range.bytes == bytes, "the size is not what was mapped");
    // A kernel that has one address of a reservation can work out the others.
    require_unused(range.reservation, space().reserved.at(range.reservation)->bytes);
    drop_pages(address, bytes);
    remove(space().mapped, address);
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return serve(__func__, kOfContext | kUnsafe, [&] {
    require(bytes != 0, "the size is 0");
    add(space().allocated, "allocation", *address = take_addresses(bytes), {bytes, context().gpu});
    mprotect(pages_of(*address), bytes, PROT_READ | PROT_WRITE);
    std::memset(pages_of(*address), kJunk, std::min(bytes, kSpoiledBytes));
  });
}

// As the real one does, this and cuMemFreeHost wait for every kernel of the context.
CUresult cuMemFree(CUdeviceptr address) {
  return serve(__func__, kOfContext | kUnsafe | kTakesEffect, [&] {
    finish_context();
    drop_pages(address, exactly(space().allocated, address).bytes);
    remove(space().allocated, address);
  });
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
  return serve(__func__, kOfContext | kUnsafe, [&] {
    require((flags & CU_MEMHOSTALLOC_DEVICEMAP) != 0, "kernels could not reach it");
    *address =
        std::memset(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kNoPages, -1, 0), kJunk, bytes);
    add(space().pinned, "pinned memory", reinterpret_cast<CUdeviceptr>(*address), {bytes});
  });
}

CUresult cuMemFreeHost(void* pinned) {
  return serve(__func__, kOfContext | kUnsafe | kTakesEffect, [&] {
    const auto address = reinterpret_cast<CUdeviceptr>(pinned);
    const size_t bytes = exactly(space().pinned, address).bytes;
    require_unused(address, bytes);  // The wait is not promised.
    finish_context();
    mprotect(pinned, bytes, PROT_NONE);
    remove(space().pinned, address);
  });
}

// NOLINTNEXTLINE(readability-non-const-parameter): the signature is NVIDIA's
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr address) {
  return serve(__func__, kOfContext, [&] {
    const auto* device = find_device_memory(address);
    const int host_type = find(space().pinned, address) != nullptr ? CU_MEMORYTYPE_HOST : 0;
    for (unsigned i = 0; i < count; ++i) {
      int& answer = *static_cast<int*>(answers[i]);
      if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        answer = device != nullptr ? static_cast<int>(CU_MEMORYTYPE_DEVICE) : host_type;
      } else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
        answer = device != nullptr ? device->second->gpu : 0;
      } else {
        require(attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED, "the fake lacks this attribute");
        answer = 0;
      }
    }
  });
}

// Pageable memory has been read when the call returns, and may be written at any time until the
// stream is waited for.
CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return serve(__func__, kOfContext, [&] {
    auto* to = reinterpret_cast<void*>(target);
    const auto* from = reinterpret_cast<const char*>(source);
    if (contents(from) == from) {
      write(stream, target, {from, bytes});
      return;
    }
    require(find_device_memory(source, bytes) != nullptr &&
                (contents(to) == to || find_device_memory(target, bytes) != nullptr),
            "the copy leaves its memory");
    enqueue(stream, {[=] { copy(contents(to), contents(from), bytes); }, {to, from}});
  });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) {
  return serve(__func__, kOfContext,
               [&] { write(stream, target, std::string(count, static_cast<char>(value))); });
}

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t count, CUstream stream) {
  return serve(__func__, kOfContext, [&] {
    require(target % sizeof(value) == 0, "the target is not aligned");
    const std::vector words(count, value);
    write(stream, target, {reinterpret_cast<const char*>(words.data()), count * sizeof(value)});
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
// NOLINTEND(performance-no-int-to-ptr)
