// Reads Ascend950's submission queue entries as strictly as is documented. It shares no code with
// the kernels' encoder, so that each checks the other.
#pragma once

#include <array>
#include <cstdint>

#include "base/error.hpp"
#include "devices/sim/fields.hpp"
#include "devices/sim/memory.hpp"

namespace tilewire::sim {

using Sqe = std::array<uint8_t, 64>;

struct Decoded {
  Bytes target;
  Bytes source;
};

// A fault is thrown as a Failure whose message lacks its subject, the entry.
inline Decoded decode(const Sqe& entry, uint16_t stream_id, uint16_t task_id) {
  Fields fields(entry);
  fields.expect("type", 11, 0, 8);
  fields.expect("stream id", stream_id, 4, 16);
  fields.expect("task id", task_id, 6, 16);
  fields.expect("kernel credit", 254, 14, 8);
  fields.expect("opcode and flags", 0x0F00, 16, 32);
  fields.expect("QoS", 0x30, 23, 8);
  const uint64_t source = fields.take(32, 64);
  const uint64_t target = fields.take(40, 64);
  const uint64_t length = fields.take(48, 32);
  fields.expect_no_more();
  if (length == 0) fail(TW_DEVICE_FAULT, "has length 0");
  if (source == 0 || target == 0) fail(TW_DEVICE_FAULT, "has a null address");
  const Decoded copy{{pointer(target), length}, {pointer(source), length}};
  if (copy.target.overlaps(copy.source)) fail(TW_DEVICE_FAULT, "has sides that overlap");
  return copy;
}

}  // namespace tilewire::sim
