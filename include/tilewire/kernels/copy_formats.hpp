// The entries of copy engines. A Core names its engine's format as `CopyFormat`, which provides:
//
//   Entry, kMaxBytes                             an entry, and the most that one can copy
//   data(channel, position, copy)                the entry that makes a copy
//   completion(core, channel, position, slot)    the entry that sets the record to position + 1
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/ring.hpp"

namespace tilewire::kernels {

// Any length and alignment. The two sides must not overlap.
struct Copy {
  TW_GLOBAL void* target;
  const TW_GLOBAL void* source;
  size_t bytes;
};

// What tw_copy_view lists. The ring has at least three slots.
struct ChannelView {
  RingView ring;
  // For Ascend950Format:
  TW_GLOBAL void* payloads;  // a line for each slot
  uint16_t stream_id;
  uint16_t task_skew;  // Position p has task id (p + task_skew) mod 65536.
};

// For an engine that is a CPU thread.
struct CpuFormat {
  struct Entry {
    Copy copy;
    uint64_t record;  // If not 0, this is a completion entry.
  };

  static constexpr size_t kMaxBytes = SIZE_MAX;

  TW_FN static Entry data(const ChannelView& /*channel*/, uint64_t /*position*/, const Copy& copy) {
    return {copy, 0};
  }

  template <class Core>
  TW_FN static Entry completion(Core& /*core*/, const ChannelView& /*channel*/, uint64_t position,
                                uint32_t /*slot*/) {
    return {{}, position + 1};
  }
};

// The submission queue entries of Ascend950's SDMA engine.
struct Ascend950Format {
  struct Entry {
    uint64_t words[8];  // NOLINT(modernize-avoid-c-arrays): device code has no std::array
  };

  static constexpr size_t kMaxBytes = UINT32_MAX;

  TW_FN static Entry data(const ChannelView& channel, uint64_t position, const Copy& copy) {
    constexpr uint64_t kSdmaType = 11;       // byte 0
    constexpr uint64_t kKernelCredit = 254;  // byte 14
    constexpr uint64_t kCopyFlags = 0x0F00;  // bytes 16-19: opcode 0 with sssv, dssv, sns and dns
    constexpr uint64_t kQos = 0x30;          // byte 23
    const uint64_t task_id = (position + channel.task_skew) & UINT16_MAX;
    return {{kSdmaType | (uint64_t{channel.stream_id} << 32) | (task_id << 48), kKernelCredit << 48,
             kCopyFlags | (kQos << 56), 0, reinterpret_cast<uint64_t>(copy.source),
             reinterpret_cast<uint64_t>(copy.target), copy.bytes, 0}};
  }

  // The engine can only copy, so the record's next value waits in a payload. Each slot has its own,
  // which lets any number of events be outstanding.
  template <class Core>
  TW_FN static Entry completion(Core& core, const ChannelView& channel, uint64_t position,
                                uint32_t slot) {
    TW_GLOBAL Entry* payload = static_cast<TW_GLOBAL Entry*>(channel.payloads) + slot;
    core.store(payload, Entry{{position + 1}});
    core.write_back(payload, kLineBytes);
    return data(channel, position,
                {const_cast<TW_GLOBAL uint64_t*>(channel.ring.record), payload, kLineBytes});
  }
};

}  // namespace tilewire::kernels
