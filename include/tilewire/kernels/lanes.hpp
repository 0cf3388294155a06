// Short loops of a kernel, and steps made of several operations, as a Core with one lane runs them.
// A Core with several lanes, such as a GPU's, overloads these in its own namespace, so call them
// unqualified.
//
// The body of a loop gets a `lane` to use in place of the core. That has the Core's accesses, and
// copy, scan and drain. No turn of a loop may depend on another.
#pragma once

#include "tilewire/kernels/core.hpp"

namespace tilewire::kernels {

// Calls `body(lane, i)` for each i below `count`.
template <class Core, class Body>
TW_FN void each(Core& core, uint32_t count, Body body) {
  for (uint32_t i = 0; i < count; ++i) body(core, i);
}

// The least i in `range` for which `holds(lane, i)`, or else its end. Later ones may be asked too.
template <class Core, class Predicate>
TW_FN uint32_t first_that(Core& core, Range range, Predicate holds) {
  while (range.begin < range.end && !holds(core, range.begin)) ++range.begin;
  return range.begin;
}

template <class Core, class Predicate>
TW_FN bool any(Core& core, uint32_t count, Predicate holds) {
  return first_that(core, Range{0, count}, holds) != count;
}

// Lists, in order, each `item` for which `make(lane, i, item)` holds, and returns how many.
// The turns of this one may depend on those before.
template <class Core, class Item, class Make>
TW_FN uint32_t collect_in_turn(Core& core, uint32_t count, TW_GLOBAL Item* list, Make make) {
  uint32_t length = 0;
  for (uint32_t i = 0; i < count; ++i) {
    Item item{};
    if (make(core, i, item)) core.store(list + length++, item);
  }
  return length;
}

template <class Core, class Item, class Make>
TW_FN uint32_t collect(Core& core, uint32_t count, TW_GLOBAL Item* list, Make make) {
  return collect_in_turn(core, count, list, make);
}

// Sets a control word that nobody reads before this core's next release, or its launch's end.
template <class Core>
TW_FN void set_word(Core& core, TW_GLOBAL uint64_t* word, uint64_t value) {
  core.release(word, value);
}

// Arrays of counts, `stride` bytes apart.
struct CountRows {
  const TW_GLOBAL uint32_t* first;
  size_t stride;
  uint32_t rows;

  [[nodiscard]] TW_FN const TW_GLOBAL uint32_t* row(uint32_t index) const {
    return first + (index * (stride / sizeof(uint32_t)));
  }
};

// Adds the first `length` counts of every row to `target`, which is scratch. This may run on until
// finish_adding, and several may add to one target at once.
template <class Core>
TW_FN void add_rows(Core& core, TW_GLOBAL uint32_t* target, CountRows counts, uint32_t length) {
  for (uint32_t row = 0; row < counts.rows; ++row) core.add(target, counts.row(row), length);
}

template <class Core>
TW_FN void finish_adding(Core& /*core*/) {}

// Where a sum goes that is a part of a larger one, which may be finite although the part is not.
struct PartialSum {
  TW_GLOBAL tw_dtype* dtype;  // out: the type in which it travels
  TW_GLOBAL void* narrow;
  TW_GLOBAL void* wide;  // for FP32, if it is not finite in its own type
};

// Like a sum, it may run on until drain(), but `target.dtype` is a plain store.
template <class Core>
TW_FN void sum_part(Core& core, PartialSum target, tw_dtype dtype, const tw_term* terms,
                    size_t count, size_t elements) {
  const bool wide = core.sum(target.narrow, dtype, terms, count, elements, Use::kSoon);
  if (wide) core.sum(target.wide, TW_FLOAT32, terms, count, elements, Use::kSoon);
  core.store(target.dtype, wide ? TW_FLOAT32 : dtype);
}

}  // namespace tilewire::kernels
