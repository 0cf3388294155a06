#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace tilewire::harness {

// Aligned columns. The first `text_columns` are flush left and the others flush right.
class Table {
 public:
  using Row = std::vector<std::string>;

  explicit Table(Row heading, size_t text_columns = 1)
      : rows_{std::move(heading)}, text_columns_(text_columns) {}

  // A short row ends in empty cells.
  void add(Row row) {
    row.resize(rows_.front().size());
    rows_.push_back(std::move(row));
  }

  [[nodiscard]] std::string plain() const;
  [[nodiscard]] std::string markdown() const;

 private:
  [[nodiscard]] std::vector<Row> padded() const;

  std::vector<Row> rows_;
  size_t text_columns_;
};

// Three significant digits, or all that stand before the point.
std::string figure(double value);

// Such as "1.50 MiB".
std::string byte_size(uint64_t bytes);

// Such as "1 rank" and "2 ranks".
std::string counted(int64_t count, const char* noun);

}  // namespace tilewire::harness
