#include "runtime/sanitizer/wording.h"

#include "runtime/hazards.h"

namespace anynpu::sanitizer {
namespace {

// Fit to stand in a call. The device is named only where it tells two streams apart.
std::string name_of(Order::Lane lane, Order::Lane other, const Order& order) {
  const int number = order.number_of(lane);
  const int device = order.device_of(lane);
  return concat(device == order.device_of(other) ? "" : concat("npu", device, '_'),
                number == 0 ? "default_stream" : concat("stream_", number));
}

bool is_collective(const Use& use) { return use.op.starts_with("hccl::"); }

Evidence evidence_of(const Use& use, const std::string& actor, const Order& order) {
  return {.what = concat(use.writes ? "written" : "read", " by ", use.op, " on ", actor),
          .site = use.site,
          .stream = use.moment ? &order.stream_of(use.moment->lane) : nullptr};
}

Finding finding_of(const Rule& rule, std::string remedy, Evidence earlier, Evidence later) {
  return {.rule = &rule,
          .message = std::string(rule.summary),
          .remedy = std::move(remedy),
          .evidence = {std::move(earlier), std::move(later)}};
}

}  // namespace

Finding describe_conflict(const Use& earlier, const Use& later, const Order& order) {
  const Order::Lane lane = earlier.moment->lane;
  const std::string first = name_of(lane, later.moment ? later.moment->lane : lane, order);
  if (later.moment) {
    const std::string second = name_of(later.moment->lane, lane, order);
    // A collective runs on a stream that the user has no name for.
    const std::string waiter = is_collective(later) ? "torch.npu.current_stream()" : second;
    const std::string call =
        is_collective(earlier) ? "work.wait()" : concat(waiter, ".wait_stream(", first, ')');
    return finding_of(hazards::kStreamRace, concat("Call ", call, " between the two."),
                      evidence_of(earlier, first, order), evidence_of(later, second, order));
  }
  return finding_of(earlier.writes ? hazards::kPendingDownload : hazards::kPendingUpload,
                    earlier.writes ? concat("Call ", first, ".synchronize() between the two.")
                                   : concat("Keep event = ", first,
                                            ".record_event() after the copy, and call "
                                            "event.synchronize() before the write."),
                    evidence_of(earlier, first, order), evidence_of(later, "the host", order));
}

Finding describe_early_free(const Use& use, Order::Lane owner, const Site* freed_at,
                            const Order& order) {
  const std::string user = name_of(use.moment->lane, owner, order);
  return finding_of(hazards::kMissingRecordStream,
                    concat("Call tensor.record_stream(", user, ") before the tensor is freed."),
                    evidence_of(use, user, order),
                    {.what = concat("freed for reuse by ", name_of(owner, use.moment->lane, order)),
                     .site = freed_at});
}

}  // namespace anynpu::sanitizer
