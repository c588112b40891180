#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "check.h"
#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/host/host_stream.h"
#include "runtime/host/parallel.h"
#include "runtime/status.h"
#include "runtime/stream_registry.h"

namespace anynpu {
namespace {

using testing::throws;
using namespace std::chrono_literals;

// The streams of one test.
class Streams {
 public:
  ~Streams() {
    gate_.set_value();
    for (const auto& stream : made_) destroy_stream(*stream);
  }

  HostStream& make() { return *made_.emplace_back(create_stream(0))->as_host(); }

  // Holds the stream until open() is called.
  void hold(HostStream& stream) {
    stream.queue()->push("gate", [gate = opened_] { gate.wait(); });
  }
  void open() { std::exchange(gate_, {}).set_value(); }

 private:
  std::promise<void> gate_;
  std::shared_future<void> opened_ = gate_.get_future();
  std::vector<std::shared_ptr<Stream>> made_;
};

TEST(only_an_idle_default_stream_runs_on_the_caller) {
  Streams streams;
  HostStream& stream = *default_stream(0).as_host();
  std::array<bool, 3> on_worker{};
  stream.launch("idle", [&] { on_worker[0] = on_worker_thread(); });
  streams.hold(stream);
  stream.launch("busy", [&] { on_worker[1] = on_worker_thread(); });
  streams.make().launch("other", [&] { on_worker[2] = on_worker_thread(); });
  streams.open();
  synchronize_device(0);
  CHECK(on_worker == std::array{false, true, true});
}

TEST(an_event_orders_two_streams_and_may_die_first) {
  Streams streams;
  HostStream& producer = streams.make();
  HostStream& consumer = streams.make();
  std::array<uint8_t, 4> source{};
  std::array<uint8_t, 4> target{};
  streams.hold(producer);
  producer.fill(source.data(), 7, source.size());
  {
    const auto event = engine().make_event(/*timing=*/false);
    event->record(producer);
    event->block(consumer);
    CHECK(!event->query());
  }
  consumer.copy(target.data(), source.data(), source.size());
  CHECK(throws([&] { consumer.synchronize(5ms); }, "5 ms"));
  streams.open();
  consumer.synchronize();
  CHECK(std::ranges::count(target, 7) == std::ssize(target));
}

TEST(timed_events_bracket_a_sleep) {
  Streams streams;
  HostStream& stream = streams.make();
  const auto start = engine().make_event(/*timing=*/true);
  const auto end = engine().make_event(/*timing=*/true);
  start->record(stream);
  CHECK(throws([&] { end->milliseconds_since(*start); }, "recorded"));
  stream.sleep(20ms);
  end->record(stream);
  end->synchronize();
  CHECK(end->milliseconds_since(*start) >= 20);
}

TEST(the_first_error_is_raised_once_and_not_by_an_earlier_event) {
  Streams streams;
  HostStream& stream = streams.make();
  const auto earlier = engine().make_event(/*timing=*/false);
  earlier->record(stream);
  bool ran = false;
  stream.launch("first", [] { throw std::runtime_error("broken"); });
  stream.launch("second", [] { fail(ErrorCode::kValue, "also broken"); });
  stream.launch("third", [&] { ran = true; });
  drain_device(0);
  earlier->synchronize();
  CHECK(throws([] { synchronize_device(0); },
               "first failed after it was queued on an npu stream: broken"));
  stream.synchronize();
  CHECK(ran);
}

void report(HostStream& stream, int64_t value) {
  const Reporter reporter = make_reporter(stream, "pick", "needs less than {bound}, got {value}");
  stream.launch("pick", [=] {
    reporter(value, 3);
    parallel_for(64, 1, [&](int64_t begin, int64_t /*end*/) { reporter(100 + begin, 3); });
  });
}

TEST(a_report_on_the_caller_is_raised_at_once) {
  Reporter()(1, 2);
  HostStream& stream = *default_stream(0).as_host();
  CHECK(throws([&] { report(stream, -7); }, "pick: needs less than 3, got -7"));
  synchronize_device(0);
}

// Each wait must throw if and only if an unseen report lies behind it, and then name the first.
TEST(faults_reach_exactly_the_waits_that_depend_on_them) {
  Streams streams;
  const std::array all{&streams.make(), &streams.make(), &streams.make()};
  const std::array events{engine().make_event(false), engine().make_event(true)};
  std::array<std::set<int>, 3> behind_stream;
  std::array<std::set<int>, 2> behind_event;
  std::set<int> seen;
  const auto check_wait = [&](auto& awaited, const std::set<int>& behind) {
    const auto first = std::ranges::find_if(behind, [&](int at) { return !seen.contains(at); });
    if (first == behind.end()) return awaited.synchronize();
    CHECK(throws([&] { awaited.synchronize(); }, concat("got ", *first)));
    seen.insert(behind.begin(), behind.end());
  };
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (int step = 0; step < 3000; ++step) {
    const size_t s = random() % all.size();
    const size_t e = random() % events.size();
    switch (random() % 5) {
      case 0:
        report(*all[s], step);
        behind_stream[s].insert(step);
        break;
      case 1:
        events[e]->record(*all[s]);
        behind_event[e] = behind_stream[s];
        break;
      case 2:
        events[e]->block(*all[s]);
        behind_stream[s].insert(behind_event[e].begin(), behind_event[e].end());
        break;
      case 3: check_wait(*all[s], behind_stream[s]); break;
      default: check_wait(*events[e], behind_event[e]);
    }
  }
  for (size_t s = 0; s < all.size(); ++s) check_wait(*all[s], behind_stream[s]);
  CHECK(!any_fault());
}

// A plain counter that only the stream protects, with every way of getting work done on it.
TEST(work_that_threads_launch_on_one_stream_never_overlaps) {
  Streams streams;
  constexpr int kThreads = 4;
  constexpr int kSteps = 3000;
  for (HostStream* stream : {default_stream(0).as_host(), &streams.make()}) {
    int counter = 0;
    const auto work = [&](int seed) {
      std::mt19937 random(seed);
      for (int step = 0; step < kSteps; ++step) {
        const auto way = random() % 8;
        if (way > 3) {
          stream->launch("increment", [&] { ++counter; });
          continue;
        }
        Turn turn(*stream);
        turn.await();
        if (way == 0) drain_device(0);
        if (way == 1) stream->sleep(1us);
        way == 2 ? stream->launch("nested", [&] { ++counter; }) : void(++counter);
      }
    };
    std::vector<std::jthread> threads(kThreads);
    for (int seed = 0; seed < kThreads; ++seed) threads[seed] = std::jthread(work, seed);
    threads.clear();
    stream->synchronize();
    CHECK(counter == kThreads * kSteps);
  }
}

TEST(retained_owners_last_until_the_work_is_done) {
  Streams streams;
  HostStream& stream = streams.make();
  const auto owner = std::make_shared<int>();
  stream.retain(owner);
  CHECK(owner.use_count() == 1);
  streams.hold(stream);
  stream.retain(owner);
  CHECK(owner.use_count() == 2);
  streams.open();
  stream.synchronize();
  CHECK(owner.use_count() == 1);
}

TEST(a_producer_cannot_get_far_ahead) {
  Streams streams;
  HostStream& stream = streams.make();
  constexpr uint64_t kTasks = 3 * WorkQueue::kMaxPending;
  std::atomic<uint64_t> launched = 0;
  uint64_t ran = 0;
  streams.hold(stream);
  std::thread producer([&] {
    for (; launched < kTasks; ++launched) stream.launch("count", [&] { ++ran; });
  });
  while (launched + 1 < WorkQueue::kMaxPending) std::this_thread::yield();
  std::this_thread::sleep_for(20ms);
  CHECK(launched <= WorkQueue::kMaxPending);
  streams.open();
  producer.join();
  stream.synchronize();
  CHECK(ran == kTasks);
}

// Plain counters that only events protect: ThreadSanitizer sees any gap in their order.
TEST(events_alone_order_random_work_from_many_threads) {
  Streams streams;
  struct Counter {
    std::mutex launch_mutex;
    std::unique_ptr<Event> last_use = engine().make_event(/*timing=*/true);
    int value = 0;
  };
  constexpr int kThreads = 4;
  constexpr int kSteps = 2000;
  const std::array all{default_stream(0).as_host(), &streams.make(), &streams.make(),
                       &streams.make()};
  std::array<Counter, 3> counters;
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int seed = 0; seed < kThreads; ++seed) {
      threads.emplace_back([&, seed] {
        std::mt19937 random(seed);
        for (int step = 0; step < kSteps; ++step) {
          HostStream& stream = *all[random() % all.size()];
          Counter& counter = counters[random() % counters.size()];
          const std::scoped_lock lock(counter.launch_mutex);
          counter.last_use->block(stream);
          stream.launch("increment", [&counter] { ++counter.value; });
          counter.last_use->record(stream);
        }
      });
    }
  }
  synchronize_device(0);
  CHECK(counters[0].value + counters[1].value + counters[2].value == kThreads * kSteps);
}

TEST(stream_registry_knows_only_live_streams) {
  const std::shared_ptr<Stream> stream = create_stream(0);
  CHECK(find_stream(stream.get()) == stream);
  destroy_stream(*stream);
  CHECK(find_stream(stream.get()) == nullptr);
  CHECK(throws([&] { destroy_stream(default_stream(0)); }));
  CHECK(throws([&] { create_stream(kMaxDevices); }));
}

TEST(parallel_for_covers_each_index_once_from_concurrent_and_nested_calls) {
  const auto cover = [] {
    for (const int64_t count : {0, 1, 7, 1000, 4097}) {
      std::vector<int> hits(count);
      parallel_for(count, 3, [&](int64_t begin, int64_t end) {
        parallel_for(end - begin, 1, [&](int64_t first, int64_t last) {
          for (int64_t i = first; i < last; ++i) ++hits[begin + i];
        });
      });
      CHECK(std::ranges::count(hits, 1) == std::ssize(hits));
    }
  };
  const std::jthread other(cover);
  cover();
}

}  // namespace
}  // namespace anynpu
