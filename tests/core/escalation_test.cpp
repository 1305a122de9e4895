#include "step/escalation.h"

#include "check.h"

using namespace vramgov;

TEST(a_step_splits_then_plans_then_tightens_then_leaves) {
  Escalation escalation(true, true);
  CHECK(escalation.begin(false) == Move::kRun && escalation.reports_shortage());
  CHECK(escalation.fell_short(false) == Move::kPlan);
  CHECK(escalation.claim_survey() && !escalation.claim_survey());
  CHECK(escalation.planned(Planned::kOther) == Move::kRun && escalation.reports_shortage());
  CHECK(escalation.fell_short(false) == Move::kPlan);
  CHECK(escalation.planned(Planned::kSame) == Move::kTighten);
  CHECK(escalation.tightened(true) == Move::kPlan);
  CHECK(escalation.planned(Planned::kSame) == Move::kRun && escalation.reports_shortage());
  CHECK(escalation.fell_short(true) == Move::kPlan);
  CHECK(escalation.planned(Planned::kSame) == Move::kTighten);
  CHECK(escalation.tightened(false) == Move::kLeave);
  CHECK(escalation.left() == Move::kRun && !escalation.reports_shortage());
}

TEST(after_a_wait_it_surveys_and_plans_again_but_only_three_times) {
  Escalation escalation(true, true);
  CHECK(escalation.begin(true) == Move::kPlan && escalation.planned(Planned::kNoFit) == Move::kRun);
  int waits = 0;
  for (; escalation.reports_relief() && waits < 9; ++waits) {
    CHECK(escalation.fell_short(false) == Move::kPlan && escalation.claim_survey());
    CHECK(escalation.planned(Planned::kNothing) == Move::kLeave && escalation.left() == Move::kRun);
  }
  CHECK(waits == 3 && !escalation.reports_shortage());
}

TEST(a_refusal_stands_when_not_even_the_survey_fits) {
  Escalation escalation(true, true);
  escalation.begin(false);
  CHECK(escalation.fell_short(true) == Move::kPlan && escalation.claim_survey());
  CHECK(escalation.planned(Planned::kNothing) == Move::kLeave &&
        escalation.left() == Move::kRefuse);
}

TEST(an_evaluation_only_leaves_and_without_savings_nothing_is_reported) {
  Escalation evaluation(true, false);
  CHECK(evaluation.begin(true) == Move::kRun && evaluation.fell_short(true) == Move::kLeave);
  CHECK(evaluation.left() == Move::kRun);
  CHECK(!evaluation.reports_shortage() && !evaluation.reports_relief());
  Escalation plain(false, true);
  CHECK(plain.begin(false) == Move::kRun && !plain.reports_shortage() && !plain.reports_relief());
}
