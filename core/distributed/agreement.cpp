#include "distributed/agreement.h"

#include <algorithm>

namespace vramgov {

Agreement agree(const std::vector<RankReport>& reports) {
  Agreement agreement;
  for (const RankReport& report : reports) {
    agreement.samples += report.samples;
    agreement.passes = std::max(agreement.passes, report.passes);
    agreement.totals.resize(std::max(agreement.totals.size(), report.counts.size()));
    for (std::size_t at = 0; at < report.counts.size(); ++at) {
      agreement.totals[at] += report.counts[at];
    }
  }
  auto odd = std::ranges::find(reports, 0, &RankReport::method);
  if (odd == reports.end()) {
    odd = std::ranges::find_if(
        reports, [&](const RankReport& one) { return one.method != reports[0].method; });
    agreement.is_doubtful = odd != reports.end();
  }
  if (odd != reports.end()) {
    agreement.dissenter = static_cast<int>(odd - reports.begin());
    agreement.passes = 0;
  }
  if (agreement.dissenter >= 0 || agreement.passes > 0) agreement.totals.clear();
  return agreement;
}

}  // namespace vramgov
