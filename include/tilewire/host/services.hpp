// What the library does for a Core whose kernel was compiled outside it. cores.hpp is the front.
#pragma once

#include "tilewire/kernels/core.hpp"

namespace tilewire::host {

// Each is the Core's operation of the same name.
class Services {
 public:
  using Place = kernels::Place;

  [[nodiscard]] virtual int64_t now_ns() const = 0;
  virtual void arrive() = 0;
  virtual bool all_arrived(Place place) = 0;
  virtual void copy(void* target, const void* source, size_t bytes, Place place) = 0;
  virtual void fan_out(void* const* targets, size_t count, const void* source, size_t bytes,
                       Place place) = 0;
  virtual bool sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count,
                   size_t elements, kernels::Use use, Place place) = 0;
  virtual void quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype,
                        size_t elements, Place place) = 0;
  virtual void drain(Place place) = 0;

 protected:
  ~Services() = default;
};

// The simulator sees every access too.
class SimServices : public Services {
 public:
  enum class Access : uint8_t { kRead, kWrite };

  virtual void load(void* value, const void* source, size_t bytes, Place place) = 0;
  virtual void store(void* target, const void* value, size_t bytes, Place place) = 0;
  virtual void write_back(const void* data, size_t bytes, Place place) = 0;
  virtual void invalidate(const void* data, size_t bytes, Place place) = 0;
  virtual uint64_t acquire(const uint64_t* word, Place place) = 0;
  virtual bool reached(const uint64_t* word, uint64_t value, Place place) = 0;
  virtual void release(uint64_t* word, uint64_t value, Place place) = 0;
  virtual void doorbell(void* doorbell, uint32_t value, Place place) = 0;
  virtual void fault(const char* what, uint32_t code, Place place) = 0;
  // Announces an access that the caller makes itself, at once and past the cache.
  virtual void touch(Access access, const void* data, size_t bytes, Place place) = 0;

 protected:
  ~SimServices() = default;
};

// What a Core knows without asking.
struct Identity {
  uint32_t index;
  uint32_t count;
  void* scratch;
};

}  // namespace tilewire::host
