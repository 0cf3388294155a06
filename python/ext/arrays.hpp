// Arguments and results of whichever array library the caller uses.
#pragma once

#include "memory.hpp"

namespace tilewire::python {

class Communicator;

// The array library that a result is made for.
class Family {
 public:
  Family() = default;  // For objects that name no library: NumPy, or on a GPU a DeviceArray.
  static Family of(nb::handle array);

  [[nodiscard]] bool is_torch() const { return torch_; }

  // A C-contiguous array that owns `block`, which is on the device of `comm`.
  [[nodiscard]] nb::object wrap(const Communicator& comm, Block block, tw_dtype dtype,
                                Shape shape) const;
  // The same for a matrix in the CPU's memory that has gaps between its rows, and keeps `owner`.
  [[nodiscard]] nb::object wrap_rows(const std::shared_ptr<void>& owner,
                                     const tw_matrix& matrix) const;

 private:
  bool torch_ = false;
  nb::object library_;  // An array API namespace.
};

// The memory of `array`, not copied. `name` is the argument's, for refusals.
View view_of(nb::handle array, const char* name, Access access, const Place& place = {});

// A two-dimensional argument as the library takes it. It keeps the argument alive.
class Matrix {
 public:
  Matrix() = default;  // Absent.
  Matrix(nb::handle array, const char* name, const Place& place, Access access = Access::kRead);
  explicit Matrix(const tw_matrix& matrix) : matrix_(matrix) {}
  static Matrix or_none(nb::handle array, const char* name, const Place& place) {
    return array.is_none() ? Matrix() : Matrix(array, name, place);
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
