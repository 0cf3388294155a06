// Arguments and results of whichever array library the caller uses.
#pragma once

#include "memory.hpp"

namespace tilewire::python {

// The array library that a result is made for.
class Family {
 public:
  Family() = default;  // NumPy, which also serves objects that name no library.
  static Family of(nb::handle array);

  // A C-contiguous array that owns `block`.
  [[nodiscard]] nb::object wrap(Block block, tw_dtype dtype, Shape shape) const;

 private:
  bool torch_ = false;
  nb::object library_;  // An array API namespace.
};

// The memory of `array`, not copied. `name` is the argument's, for refusals.
View view_of(nb::handle array, const char* name, Access access);

// A two-dimensional argument as the library takes it. Valid while the argument lives.
class Matrix {
 public:
  Matrix() = default;  // Absent.
  Matrix(nb::handle array, const char* name, Access access = Access::kRead);
  explicit Matrix(const tw_matrix& matrix) : matrix_(matrix) {}
  static Matrix or_none(nb::handle array, const char* name) {
    return array.is_none() ? Matrix() : Matrix(array, name);
  }

  // NULL if absent.
  [[nodiscard]] const tw_matrix* get() const {
    return matrix_.dtype == tw_dtype{} ? nullptr : &matrix_;
  }

 private:
  tw_matrix matrix_{};
  nb::object pin_;
};

// A name, a NumPy type or a torch type.
tw_dtype to_dtype(nb::handle spec);

}  // namespace tilewire::python
