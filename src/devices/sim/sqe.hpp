// Reads Ascend950's submission queue entries as strictly as is documented. It shares no code with
// the kernels' encoder, so that each checks the other.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "base/error.hpp"
#include "devices/sim/memory.hpp"

namespace tilewire::sim {

using Sqe = std::array<uint8_t, 64>;

struct Decoded {
  Bytes target;
  Bytes source;
};

// A fault is thrown as a Failure whose message lacks its subject, the entry.
inline Decoded decode(Sqe rest, uint16_t stream_id, uint16_t task_id) {
  const auto take = [&rest](size_t offset, size_t bytes) {
    uint64_t value = 0;
    while (bytes-- > 0) value = (value << 8) | std::exchange(rest.at(offset + bytes), 0);
    return value;
  };
  const auto expect = [&](const char* field, size_t offset, size_t bytes, uint64_t wanted) {
    if (const uint64_t value = take(offset, bytes); value != wanted) {
      fail(TW_DEVICE_FAULT, "has {} {}, not {}", field, value, wanted);
    }
  };
  expect("type", 0, 1, 11);
  expect("stream id", 4, 2, stream_id);
  expect("task id", 6, 2, task_id);
  expect("kernel credit", 14, 1, 254);
  expect("opcode and flags", 16, 4, 0x0F00);
  expect("QoS", 23, 1, 0x30);
  const uint64_t source = take(32, 8);
  const uint64_t target = take(40, 8);
  const uint64_t length = take(48, 4);
  if (const auto* set = std::ranges::find_if(rest, [](uint8_t byte) { return byte != 0; });
      set != rest.end()) {
    fail(TW_DEVICE_FAULT, "has {} in byte {}, which must be 0", *set, set - rest.begin());
  }
  if (length == 0) fail(TW_DEVICE_FAULT, "has length 0");
  if (source == 0 || target == 0) fail(TW_DEVICE_FAULT, "has a null address");
  const Decoded copy{{pointer(target), length}, {pointer(source), length}};
  if (copy.target.overlaps(copy.source)) fail(TW_DEVICE_FAULT, "has sides that overlap");
  return copy;
}

}  // namespace tilewire::sim
