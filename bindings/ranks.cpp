#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "distributed/agreement.h"
#include "distributed/buckets.h"
#include "distributed/consensus.h"
#include "distributed/local_ranks.h"
#include "distributed/network_ranks.h"
#include "os/address.h"

namespace vramgov::bindings {
namespace {

template <auto kRows>
auto array_of(Consensus& meeting) {
  const std::span rows = (meeting.*kRows)();
  return nb::ndarray<nb::numpy, std::int64_t>(rows.data(), {rows.size()});
}

void bind_meeting(nb::module_& module) {
  nb::enum_<Standing>(module, "Standing")
      .value("fine", Standing::kFine)
      .value("spoiled", Standing::kSpoiled)
      .value("waiting", Standing::kWaiting)
      .value("does_not_fit", Standing::kDoesNotFit)
      .value("failed", Standing::kFailed);
  nb::enum_<Topic>(module, "Topic")
      .value("opening", Topic::kOpening)
      .value("counts", Topic::kCounts)
      .value("gather", Topic::kGather)
      .value("used", Topic::kUsed)
      .value("reduce", Topic::kReduce)
      .value("verdict", Topic::kVerdict)
      .value("sum", Topic::kSum)
      .value("commit", Topic::kCommit)
      .value("set_up", Topic::kSetUp)
      .value("save", Topic::kSave)
      .value("resume", Topic::kResume);
  nb::enum_<Turn>(module, "Turn")
      .value("go", Turn::kGo)
      .value("repeat", Turn::kRepeat)
      .value("restart", Turn::kRestart)
      .value("astray", Turn::kAstray)
      .value("does_not_fit", Turn::kDoesNotFit)
      .value("failed", Turn::kFailed);
  module.attr("WISH_SAVE") = int{kWishSave};
  module.attr("WISH_STOP") = int{kWishStop};
  module.attr("WISH_REPORT") = int{kWishReport};
  module.attr("MOST_NUMBERS") = Consensus::kMostNumbers;
  module.attr("MOST_FLAGS") = Consensus::kMostFlags;
  nb::class_<RankMessage>(module, "RankMessage")
      .def(nb::init<Topic, std::int64_t, Standing, int>());
  nb::class_<RankDecision>(module, "RankDecision")
      .def_ro("turn", &RankDecision::turn)
      .def_ro("rank", &RankDecision::rank)
      .def_ro("topic", &RankDecision::topic)
      .def_ro("is_spoiled", &RankDecision::is_spoiled)
      .def_ro("wishes", &RankDecision::wishes);
  nb::class_<Consensus>(module, "Consensus")
      .def(nb::init<int>())
      .def("say", &Consensus::say)
      .def("say_flags", &Consensus::say_flags)
      .def("said", array_of<&Consensus::said>, nb::rv_policy::reference_internal)
      .def("table", array_of<&Consensus::table>, nb::rv_policy::reference_internal)
      .def("rule", &Consensus::rule)
      .def("numbers", &Consensus::numbers)
      .def("flags", &Consensus::flags);
  nb::class_<RankLinks>(module, "RankLinks")
      .def(
          "exchange",
          [](RankLinks& self, Consensus& meeting) {
            self.exchange(meeting.said(), meeting.table());
          },
          WithoutGil())
      .def(
          "trade",
          [](RankLinks& self, Address given, Address taken, std::size_t size_bytes, int target,
             int source) {
            self.trade({reinterpret_cast<const std::byte*>(given), size_bytes}, target,
                       {reinterpret_cast<std::byte*>(taken), size_bytes}, source);
          },
          WithoutGil())
      .def("hang_up", &RankLinks::hang_up);
  nb::class_<LocalRanks>(module, "LocalRanks")
      .def(nb::init<std::string, int, int>())
      .def("call", &LocalRanks::call)
      .def("answer", &LocalRanks::answer);
  nb::class_<NetworkRanks>(module, "NetworkRanks")
      .def(nb::init<int, int>(), WithoutGil())
      .def_prop_ro("contact", &NetworkRanks::contact)
      .def("call", &NetworkRanks::call, WithoutGil())
      .def("answer", &NetworkRanks::answer, WithoutGil());
}

void bind_buckets(nb::module_& module) {
  nb::class_<GradientForm>(module, "GradientForm").def(nb::init<int, Bytes, std::int64_t>());
  nb::class_<BucketPart>(module, "BucketPart")
      .def_ro("gradient", &BucketPart::gradient)
      .def_ro("begin_row", &BucketPart::begin_row)
      .def_ro("end_row", &BucketPart::end_row)
      .def_ro("offset_bytes", &BucketPart::offset_bytes);
  nb::class_<Bucket>(module, "Bucket")
      .def_ro("parts", &Bucket::parts)
      .def_ro("size_bytes", &Bucket::size_bytes);
  nb::class_<Buckets>(module, "Buckets")
      .def(nb::init<const std::vector<GradientForm>&, Bytes>())
      .def("all", &Buckets::all)
      .def("begin_round", &Buckets::begin_round)
      .def("end_round", &Buckets::end_round)
      .def("before_backward", &Buckets::before_backward)
      .def("stop_sending_early", &Buckets::stop_sending_early)
      .def("arrived", &Buckets::arrived)
      .def("take", &Buckets::take)
      .def_rw("is_spoiled", &Buckets::is_spoiled);
}

}  // namespace

void bind_ranks(nb::module_& module) {
  bind_meeting(module);
  bind_buckets(module);
  nb::class_<RankReport>(module, "RankReport")
      .def(nb::init<std::int64_t, std::int64_t, int, std::vector<double>>());
  nb::class_<Agreement>(module, "Agreement")
      .def_ro("samples", &Agreement::samples)
      .def_ro("dissenter", &Agreement::dissenter)
      .def_ro("is_doubtful", &Agreement::is_doubtful)
      .def_ro("passes", &Agreement::passes)
      .def_ro("totals", &Agreement::totals);
  module.def("agree", agree);
}

}  // namespace vramgov::bindings
