#include "split/outline.h"

#include <limits>

#include "check.h"

using namespace vramgov;

namespace {

// Of a function that flattens rows of 10, scales by 0.5, and uses its samples and their inverse.
Outline outline_of(int samples) {
  return {.samples = samples,
          .calls = {11, 22, 33},
          .sizes = {-1, 1, 10, samples, std::int64_t{10} * samples},
          .numbers = {0.5, 1.0 * samples, -3.0 / samples}};
}

std::string departure_of(const Outline& part, bool is_trimmed = false) {
  return departure(outline_of(12), part, number_powers(outline_of(3), outline_of(2)), is_trimmed);
}

bool says(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace

TEST(a_number_is_constant_or_grows_or_shrinks_with_the_samples) {
  CHECK(number_powers(outline_of(3), outline_of(2)) == std::vector{0, 1, -1});
}

TEST(a_part_of_any_size_follows_the_whole) {
  for (int samples = 1; samples <= 12; ++samples) CHECK(departure_of(outline_of(samples)).empty());
}

TEST(other_calls_depart) {
  Outline part = outline_of(1);
  part.calls[1] = 44;
  CHECK(departure_of(part) == "the function runs other operators for 1 sample than for 12");
  part = outline_of(4);
  part.sizes.pop_back();
  CHECK(says(departure_of(part, true), "other operators for 4 samples"));
  part = outline_of(4);
  part.numbers.push_back(1);
  CHECK(says(departure_of(part), "other operators"));
  CHECK(says(departure(outline_of(12), outline_of(4), {}, false), "other operators"));
}

TEST(a_size_must_stay_or_follow_the_samples_unless_it_is_a_trimmed_width) {
  Outline part = outline_of(4);
  part.sizes[2] = 7;
  CHECK(says(departure_of(part), "a size that does not follow"));
  CHECK(departure_of(part, true).empty());
  part.sizes[1] = 2;  // a dimension
  CHECK(says(departure_of(part, true), "a size that does not follow"));
}

TEST(a_number_must_follow_its_own_power) {
  for (std::size_t i = 0; i < 3; ++i) {
    Outline part = outline_of(4);
    part.numbers[i] *= 1 + 1e-9;
    CHECK(says(departure_of(part), "a Python number that is different for 4 samples"));
  }
  Outline part = outline_of(4);
  part.numbers[1] = 12;
  CHECK(!departure_of(part).empty());
}

TEST(numbers_that_are_not_finite_equal_only_themselves) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::vector numbers{kInfinity, -kInfinity, std::numeric_limits<double>::quiet_NaN(), 1.0};
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    for (std::size_t j = 0; j < numbers.size(); ++j) {
      const Outline whole{12, {}, {}, {numbers[i]}};
      const Outline part{4, {}, {}, {numbers[j]}};
      CHECK(departure(whole, part, {0}, false).empty() == (i == j));
      CHECK((number_powers(whole, part)[0] == 0) == (i == j));
    }
  }
}
