// The rows that a streaming combine writes into a chunk, one after another.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/packed.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::kernels {

// A record is one row or one partial sum, padded to `unit`. Both ends know the routes, so nothing
// names its token. If sums can *widen*, the chunk starts with a byte for each of its tokens, which
// says whether that token's would not be finite in the rows' type and so travels as FP32.
class RecordFormat {
 public:
  RecordFormat() = default;
  // `dtype` is the layer's, or that of a packed row.
  TW_FN RecordFormat(const Layer& layer, tw_dtype dtype, bool whole_rows, uint32_t chunk_tokens,
                     size_t unit)
      : dtype_(dtype), hidden_(layer.hidden), unit_(unit) {
    const bool widens = !whole_rows && tw_dtype_size(dtype) == 2;
    header_bytes_ = widens ? round_up(chunk_tokens, unit) : 0;
    most_bytes_ = header_bytes_ + (size_t{chunk_tokens} * (whole_rows ? layer.top_k : 1) *
                                   record_bytes(widens ? TW_FLOAT32 : dtype));
  }

  [[nodiscard]] TW_FN tw_dtype dtype() const { return dtype_; }
  [[nodiscard]] TW_FN size_t hidden() const { return hidden_; }
  [[nodiscard]] TW_FN size_t header_bytes() const { return header_bytes_; }
  // Of a chunk.
  [[nodiscard]] TW_FN size_t most_bytes() const { return most_bytes_; }

  [[nodiscard]] TW_FN size_t record_bytes(tw_dtype dtype) const {
    return round_up(row_bytes_of(dtype, hidden_), unit_);
  }

 private:
  tw_dtype dtype_{};
  size_t hidden_ = 0;
  size_t unit_ = 0;
  size_t header_bytes_ = 0;
  size_t most_bytes_ = 0;
};

// Its writes run on until drain().
class RecordWriter {
 public:
  TW_FN RecordWriter(const RecordFormat& format, TW_GLOBAL char* chunk)
      : format_(format), chunk_(chunk), end_(format.header_bytes()) {}

  template <class Core>
  TW_FN void add_row(Core& core, const tw_term& term) {
    if (is_packed(format_.dtype())) {
      core.quantize(chunk_ + end_, format_.dtype(), term.row, term.dtype, format_.hidden());
    } else {
      core.copy(chunk_ + end_, term.row, format_.hidden() * tw_dtype_size(term.dtype));
    }
    end_ += format_.record_bytes(format_.dtype());
  }

  // `token` counts from the chunk's first. A sum is quantised from FP32, in the scratch `floats`.
  template <class Core>
  TW_FN void add_sum(Core& core, uint32_t token, const tw_term* terms, size_t count,
                     TW_GLOBAL float* floats) {
    const auto sum = [&](TW_GLOBAL void* target, tw_dtype dtype) {
      return core.sum(target, dtype, terms, count, format_.hidden(), Use::kSoon);
    };
    if (is_packed(format_.dtype())) {
      sum(floats, TW_FLOAT32);
      core.drain();
      add_row(core, {floats, 1.0F, TW_FLOAT32});
      core.drain();
      return;
    }
    const bool wide = sum(chunk_ + end_, format_.dtype());
    if (wide) {
      core.drain();
      sum(chunk_ + end_, TW_FLOAT32);
    }
    if (format_.header_bytes() != 0) core.store(at<uint8_t>(chunk_, token), uint8_t{wide});
    end_ += format_.record_bytes(wide ? TW_FLOAT32 : format_.dtype());
  }

  // Returns the chunk's length, which is 0 if it has no records.
  template <class Core>
  TW_FN size_t close(Core& core) const {
    core.write_back(chunk_, format_.header_bytes());
    return end_ == format_.header_bytes() ? 0 : end_;
  }

 private:
  const RecordFormat& format_;
  TW_GLOBAL char* chunk_;
  size_t end_;
};

// Whatever the chunk holds, it stays within the format's most_bytes().
struct RecordReader {
  TW_GLOBAL char* chunk;  // null until it is opened
  size_t next;

  template <class Core>
  TW_FN static RecordReader open(Core& core, const RecordFormat& format, TW_GLOBAL char* chunk) {
    core.invalidate(chunk, format.header_bytes());
    return {chunk, format.header_bytes()};
  }

  template <class Core>
  TW_FN tw_term take(Core& core, const RecordFormat& format, uint32_t token, float weight) {
    const bool wide = format.header_bytes() != 0 && core.load(at<uint8_t>(chunk, token)) != 0;
    const tw_term term{chunk + next, weight, wide ? TW_FLOAT32 : format.dtype()};
    next += format.record_bytes(term.dtype);
    return term;
  }
};

}  // namespace tilewire::kernels
