#include "harness/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace tilewire::harness {
namespace {

// Characters, not bytes: UTF-8's continuation bytes take no room.
size_t width_of(const std::string& cell) {
  return std::ranges::count_if(cell, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

std::vector<Table::Row> Table::padded() const {
  std::vector<Row> rows = rows_;
  for (size_t column = 0; column < rows.front().size(); ++column) {
    size_t width = 2;
    for (const Row& row : rows) width = std::max(width, width_of(row[column]));
    for (Row& row : rows) {
      std::string& cell = row[column];
      cell.insert(column < text_columns_ ? cell.size() : 0, width - width_of(cell), ' ');
    }
  }
  return rows;
}

std::string Table::plain() const {
  std::vector<Row> rows = padded();
  Row rule;
  for (const std::string& cell : rows.front())
    rule.push_back(fmt::format("{:─<{}}", "", width_of(cell)));
  rows.insert(rows.begin() + 1, rule);
  std::string text;
  for (const Row& row : rows) {
    text += fmt::format("  {}", fmt::join(row, "  "));
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string Table::markdown() const {
  std::vector<Row> rows = padded();
  Row rule;
  for (const std::string& cell : rows.front()) {
    rule.push_back(std::string(width_of(cell) - 1, '-') +
                   (rule.size() < text_columns_ ? '-' : ':'));
  }
  rows.insert(rows.begin() + 1, rule);
  std::string text;
  for (const Row& row : rows) text += fmt::format("| {} |\n", fmt::join(row, " | "));
  return text;
}

std::string figure(double value) {
  if (value < 9.995) return fmt::format("{:.2f}", value);
  return fmt::format("{:.{}f}", value, value < 99.95 ? 1 : 0);
}

std::string byte_size(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{} {}", figure(size), kUnits.at(unit));
}

std::string counted(int64_t count, const char* noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace tilewire::harness
