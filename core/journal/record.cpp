#include "journal/record.h"

namespace vramgov::journal {

std::string line_of(std::string_view kind, double time, const Fields& fields) {
  constexpr int kDigitsToMicroseconds = 16;
  const Fields head = Fields().add("kind", kind).add("time", time, kDigitsToMicroseconds);
  return "{\"v\":" + std::to_string(kVersion) + head.text() + fields.text() + "}\n";
}

Fields Levels::fields() const {
  return Fields()
      .add("own_bytes", own_bytes)
      .add("spill_bytes", spill_bytes)
      .add("neighbour_bytes", neighbour_bytes)
      .add("budget_bytes", budget_bytes < kUnlimited ? std::optional(budget_bytes) : std::nullopt)
      .add("room_bytes", room_bytes);
}

std::string Step::line() const {
  constexpr int kDigitsOfFloat = 9;
  Fields fields;
  fields.add("step", number);
  loss ? fields.add("loss", *loss, kDigitsOfFloat) : fields.add_json("loss", "null");
  fields.add("seconds", seconds, 5)
      .add("samples", samples)
      .add("samples_per_second", seconds > 0 ? samples / seconds : 0, 5)
      .add("pieces", pieces)
      .add("micro_batch", micro_batch);
  if (!cause.empty()) fields.add("cause", cause);
  fields.add("retries", retries)
      .add("total_retries", total_retries)
      .add("peak_bytes", peak_bytes)
      .merge(levels.fields())
      .add("plan", plan)
      .add("saved_bytes", saved_bytes);
  return line_of("step", time, fields);
}

}  // namespace vramgov::journal
