// A governor's journal: its steps, its decisions, and the changes that reach it from outside.
#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "cuda/card_slots.h"
#include "journal/change_explainer.h"
#include "journal/remote.h"
#include "journal/writer.h"
#include "os/process.h"
#include "step/room.h"

namespace vramgov::journal {

// What the framework knows of a step that has ended.
struct StepSummary {
  std::optional<double> loss;  // with none, that of `request_loss`
  std::span<const int> pieces;
  int retries = 0;
  Bytes peak_bytes = 0;
  Bytes spilled_bytes = 0;
  std::int64_t elements_per_sample = 0;
  bool is_trimmed = false;
};

// A line for the program's log.
struct News {
  bool is_warning = false;
  std::string text;
};

// Until it is opened it writes nothing, and only gives log lines. It serves one thread, though any
// may call `note` and `set_budget`.
class Recorder {
 public:
  // `limit_bytes` gives the budget of `vramgov.limit` or `vramgov run`, on any thread.
  Recorder(const Bounds& bounds, std::function<Bytes()> limit_bytes);
  ~Recorder() { listener_.reset(); }

  void open(const Path& run_dir, int rank, const Fields& identity, Bytes most_bytes = kTrackBytes);
  void flush();
  void close();

  // Throws Error if the driver refuses.
  void use_card(int index);
  // Has the card send the float at `loss` when `stream` gets there, for the next `end_step`.
  void request_loss(Address loss, Address stream);

  // Each returns whether a change of settings or a log line is waiting.
  bool begin_step(std::int64_t number);
  bool end_step(const StepSummary& outcome, const Usage& usage, const Room& room);
  // For a step that waits. It records a sample now and then.
  bool wait(const Usage& usage, const Room& room);

  void note(const Event& event, std::optional<std::int64_t> step = {});
  // The steps that follow have other savings, or with no bytes none. Returns the plan's number.
  int set_plan(std::optional<Bytes> saved_bytes);
  // The program's own choice, which outranks any earlier change.
  void set_budget(Bytes budget_bytes);

  std::vector<News> take_news();
  std::optional<Settings> take_change();
  // Work did not fit. If that may be the fault of changes under which no step has ended yet, they
  // are taken back, and there is a change to take.
  bool take_back();

 private:
  Change grant(const Change& asked);
  void tell(const Event& event, bool is_warning = false);
  bool has_news();

  Bounds bounds_;
  std::function<Bytes()> limit_bytes_;
  std::unique_ptr<Writer> writer_;
  std::unique_ptr<Listener> listener_;
  ChangeExplainer explainer_;
  std::atomic<std::int64_t> step_ = 0;  // that runs, or ran last
  std::int64_t total_retries_ = 0;
  std::optional<double> since_seconds_;  // the last step's end, or the first one's start
  double began_time_ = 0;
  double sampled_seconds_ = 0;
  int plans_ = 0;
  int policies_ = 0;
  std::optional<Bytes> saved_bytes_;
  std::optional<CardSlots> card_;
  std::size_t claims_ = 0;
  std::uint32_t* claimed_ = nullptr;

  // Under the mutex.
  Settings wanted_;
  Settings in_force_;
  Settings proven_;  // by the last step that ended
  std::vector<News> news_;
  std::atomic<bool> has_news_ = false;
  ForkSafeMutex mutex_;
};

}  // namespace vramgov::journal
