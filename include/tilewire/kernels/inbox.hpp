// The staging memory in which a rank receives what it cannot read for itself in a combine.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::kernels {

// Tokens pass in chunks, so the inbox is bounded and stays in the cache. It has a lane for each
// peer, twice over: chunk c + 1 is written while chunk c is read. A lane is a stack of planes, each
// with a slot for every token of the chunk:
//
//   whole rows     plane i has the token's i-th row from that peer
//   partial sums   plane 0 has a line with the sum's tw_dtype, then the sum. One that travels as
//                  FP32 instead lies in a double slot of planes 1 and 2.
class InboxShape {
 public:
  static constexpr size_t kHeaderBytes = kLineBytes;

  InboxShape() = default;
  // `chunk_bytes` is about how much one rank sends to one peer in a chunk.
  TW_FN InboxShape(const Layer& layer, bool whole_rows, size_t chunk_bytes, uint32_t ranks)
      : planes_(layer.dtype == TW_FLOAT32 ? 1 : 3),
        lanes_(ranks - 1),
        slot_bytes_(round_up(layer.row_bytes(), kLineBytes) + (whole_rows ? 0 : kHeaderBytes)) {
    if (whole_rows) planes_ = layer.top_k;
    const size_t token_bytes = slot_bytes_ * (whole_rows ? layer.top_k : 1);
    chunk_tokens_ = static_cast<uint32_t>((chunk_bytes + token_bytes - 1) / token_bytes);
  }

  [[nodiscard]] TW_FN size_t slot_bytes() const { return slot_bytes_; }

  [[nodiscard]] TW_FN uint32_t chunks(uint32_t tokens) const {
    return static_cast<uint32_t>((uint64_t{tokens} + chunk_tokens_ - 1) / chunk_tokens_);
  }

  // Which of a rank's `tokens` are in `chunk`.
  [[nodiscard]] TW_FN Range tokens_in(uint32_t chunk, uint32_t tokens) const {
    const uint64_t begin = uint64_t{chunk} * chunk_tokens_;
    return {static_cast<uint32_t>(smaller<uint64_t>(begin, tokens)),
            static_cast<uint32_t>(smaller<uint64_t>(begin + chunk_tokens_, tokens))};
  }

  // The size of the inbox of a rank with `tokens`.
  [[nodiscard]] TW_FN size_t bytes(uint32_t tokens) const {
    return size_t{tokens > chunk_tokens_ ? 2U : 1U} * lanes_ * planes_ * plane_bytes(tokens);
  }

  // Offsets in an arena.
  struct Lane {
    size_t start;
    size_t plane_bytes;
    size_t slot_bytes;
    uint32_t first_token;

    [[nodiscard]] TW_FN size_t slot(uint32_t token, size_t plane = 0) const {
      return start + (plane * plane_bytes) + ((token - first_token) * slot_bytes);
    }
    [[nodiscard]] TW_FN size_t wide_slot(uint32_t token) const {
      return slot(token, 1) + ((token - first_token) * slot_bytes);
    }
  };

  // Where `source` writes `chunk` for a rank `owner` that has `tokens` and its inbox at `inbox`.
  [[nodiscard]] TW_FN Lane lane(uint32_t owner, uint32_t tokens, size_t inbox, uint32_t source,
                                uint32_t chunk) const {
    const size_t index = (size_t{chunk & 1} * lanes_) + (source > owner ? source - 1 : source);
    return {inbox + (index * planes_ * plane_bytes(tokens)), plane_bytes(tokens), slot_bytes_,
            chunk * chunk_tokens_};
  }

 private:
  [[nodiscard]] TW_FN size_t plane_bytes(uint32_t tokens) const {
    return smaller(tokens, chunk_tokens_) * slot_bytes_;
  }

  uint32_t planes_ = 0;
  uint32_t lanes_ = 0;
  size_t slot_bytes_ = 0;
  uint32_t chunk_tokens_ = 0;
};

}  // namespace tilewire::kernels
