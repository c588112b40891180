#pragma once

#include <array>

#include "runtime/rules.h"

// What the sanitizer finds. These have the form of chip rules, so that they are waived alike.
namespace anynpu::hazards {

inline constexpr Rule kStreamRace{
    "stream-race", kAllFamilies, RuleBasis::kKnown,
    "Two streams touch the same bytes, one of them writing, with nothing to order them.",
    "Make the later stream wait for the earlier one, with `wait_stream` or `wait_event`."};

inline constexpr Rule kMissingRecordStream{
    "missing-record-stream", kAllFamilies, RuleBasis::kKnown,
    "Memory is freed while another stream may still use it, with a missing record_stream.",
    "Call `record_stream` on the tensor, or make the allocating stream wait first."};

inline constexpr Rule kPendingDownload{
    "pending-download", kAllFamilies, RuleBasis::kKnown,
    "The host uses the result of a non-blocking download before any synchronisation.",
    "Synchronise the stream, or an event recorded after the copy."};

inline constexpr Rule kPendingUpload{
    "pending-upload", kAllFamilies, RuleBasis::kKnown,
    "The host overwrites a pinned buffer while its upload may be pending.",
    "Record an event after the copy, and synchronise it before the buffer is written again."};

inline constexpr std::array kAll{&kStreamRace, &kMissingRecordStream, &kPendingDownload,
                                 &kPendingUpload};

}  // namespace anynpu::hazards
