// As much of JSON as the journal needs: writing objects, and walking over their members.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace vramgov::journal {

// Members of an object, each with a comma before it. Keys are ours, and need no escapes.
class Fields {
 public:
  Fields& add(std::string_view key, std::integral auto number) {
    return add_json(key, std::to_string(number));
  }
  // With `digits` significant digits. What JSON has no number for becomes "NaN" or "[-]Infinity".
  Fields& add(std::string_view key, double number, int digits);
  // Bytes that are not UTF-8 become U+FFFD.
  Fields& add(std::string_view key, std::string_view text);
  template <class Value>
  Fields& add(std::string_view key, const std::optional<Value>& value) {
    return value ? add(key, *value) : add_json(key, "null");
  }
  Fields& add_json(std::string_view key, std::string_view json);
  // All members of an object that is JSON on one line.
  Fields& merge(std::string_view object);
  Fields& merge(const Fields& other);

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

// Checks the outline of an object, and not what is inside its values.
class Members {
 public:
  explicit Members(std::string_view object);

  // Moves to the next member. False at the end, or at a fault.
  bool next();
  // Whether `next` has come to the closing brace, with nothing after it.
  bool is_whole() const { return is_whole_; }

  std::string_view key() const { return key_; }
  // A string comes without its quotes, and with its escapes as they are.
  std::string_view value() const { return value_; }
  // "NaN" and "Infinity" count, with or without quotes.
  std::optional<double> number() const;

 private:
  bool take(char wanted);
  bool take_string(std::string_view& inside);
  bool take_value();

  std::string_view rest_;
  std::string_view key_;
  std::string_view value_;
  bool is_first_ = true;
  bool is_whole_ = false;
};

}  // namespace vramgov::journal
