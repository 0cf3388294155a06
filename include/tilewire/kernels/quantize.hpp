// Packs every row of a batch, with no peer involved.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::kernels {

struct QuantizeArgs {
  Rows target;
  tw_dtype packed;
  Rows source;
  tw_dtype dtype;
  uint32_t rows;
  size_t elements;
};

struct QuantizeLayout {
  TW_FN QuantizeLayout(const QuantizeArgs& /*args*/, uint32_t /*ranks*/) {}

  size_t scratch_bytes = 0;
  size_t shared_bytes = 0;
};

template <class Link>
class Quantize {
 public:
  using Args = QuantizeArgs;
  using Layout = QuantizeLayout;

  template <class Core>
  TW_FN Quantize(Core& /*core*/, const Link& /*link*/, const Args& args, TW_GLOBAL void* /*shared*/)
      : args_(args) {}

  template <class Core>
  TW_FN Step step(Core& core) const {
    const Range rows = share(core, {0, args_.rows});
    for (uint32_t row = rows.begin; row < rows.end; ++row) {
      core.quantize(args_.target.row(row), args_.packed, args_.source.row(row), args_.dtype,
                    args_.elements);
    }
    core.drain();
    return Step::kDone;
  }

 private:
  const Args& args_;
};

}  // namespace tilewire::kernels
