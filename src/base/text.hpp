// Text in records of fixed size, and numbers in text.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <optional>
#include <string_view>

namespace tilewire {

// Text with no pointer in it. What does not fit is cut off, between UTF-8 characters.
template <size_t Bytes>
class FixedText {
 public:
  FixedText& operator=(std::string_view text) {
    size_t length = std::min(text.size(), Bytes - 1);
    while (length != 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;
    chars_[text.copy(chars_.data(), length)] = '\0';
    return *this;
  }

  [[nodiscard]] const char* c_str() const { return chars_.data(); }
  // Stays in bounds even for bytes that another process wrote.
  [[nodiscard]] std::string_view view() const {
    return {chars_.begin(), std::ranges::find(chars_, '\0')};
  }

 private:
  std::array<char, Bytes> chars_{};
};

// The number that is the whole of `text`.
template <class T>
std::optional<T> parse_number(std::string_view text) {
  T value{};
  const char* end = text.data() + text.size();
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): `end` bounds it
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc{} || stop != end) return std::nullopt;
  return value;
}

}  // namespace tilewire
