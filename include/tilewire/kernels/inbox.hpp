// The staging memory in which a rank receives what it cannot read for itself in a combine.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::kernels {

// Tokens pass in chunks, so the inbox is bounded and stays in the cache. It has a lane for each
// peer, twice over: chunk c + 1 is written while chunk c is read. A lane has a slot for each
// token's partial sum or, when whole rows travel, for each of its routes.
class InboxShape {
 public:
  // A partial sum follows a line that holds its tw_dtype, and has room to be FP32.
  static constexpr size_t kHeaderBytes = kLineBytes;

  // `chunk_bytes` is about how much one rank sends to one peer in a chunk.
  TW_FN InboxShape(const Layer& layer, bool whole_rows, size_t chunk_bytes, uint32_t ranks)
      : depth_(whole_rows ? layer.top_k : 1),
        lanes_(ranks - 1),
        slot_bytes_(
            round_up(whole_rows ? layer.row_bytes() : kHeaderBytes + (layer.hidden * sizeof(float)),
                     kLineBytes)),
        chunk_tokens_(static_cast<uint32_t>(larger<size_t>(
            1, chunk_bytes / (depth_ * larger(layer.row_bytes(), kLineBytes * 4))))) {}

  [[nodiscard]] TW_FN uint32_t chunks(uint32_t tokens) const {
    return static_cast<uint32_t>((uint64_t{tokens} + chunk_tokens_ - 1) / chunk_tokens_);
  }

  // Which of a rank's `tokens` are in `chunk`.
  [[nodiscard]] TW_FN Range tokens_in(uint32_t chunk, uint32_t tokens) const {
    const uint64_t begin = uint64_t{chunk} * chunk_tokens_;
    return {static_cast<uint32_t>(smaller<uint64_t>(begin, tokens)),
            static_cast<uint32_t>(smaller<uint64_t>(begin + chunk_tokens_, tokens))};
  }

  [[nodiscard]] TW_FN size_t bytes(uint32_t tokens) const {
    return size_t{tokens > chunk_tokens_ ? 2U : 1U} * lanes_ * depth_ * plane_bytes(tokens);
  }

  // Where, in the inbox of a rank `owner` with `tokens`, `source` writes the first row of `token`.
  [[nodiscard]] TW_FN size_t slot(uint32_t owner, uint32_t tokens, uint32_t source, uint32_t chunk,
                                  uint32_t token) const {
    const size_t lane = (size_t{chunk & 1} * lanes_) + (source > owner ? source - 1 : source);
    return (lane * depth_ * plane_bytes(tokens)) +
           ((token - (chunk * chunk_tokens_)) * slot_bytes_);
  }

  // The distance from one whole row of a token to its next.
  [[nodiscard]] TW_FN size_t plane_bytes(uint32_t tokens) const {
    return smaller(tokens, chunk_tokens_) * slot_bytes_;
  }

 private:
  uint32_t depth_;
  uint32_t lanes_;
  size_t slot_bytes_;
  uint32_t chunk_tokens_;
};

}  // namespace tilewire::kernels
