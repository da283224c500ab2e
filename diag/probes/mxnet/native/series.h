// Series of bounded length. When one is full it halves its resolution and keeps what matters.
#pragma once

#include <algorithm>
#include <vector>

#include "events.h"

namespace diag {

struct Level {
  Nanos time;
  Bytes live, rounded, reserved;
  int64_t queue;
};

// A device over time. Each interval keeps its last level and the levels at its three peaks.
class Timeline {
 public:
  void Add(const Level& level) {
    const Interval point{level, level, level, level};
    if (!intervals_.empty() && Together(intervals_.back(), point)) {
      Merge(intervals_.back(), point);
      return;
    }
    intervals_.push_back(point);
    while (intervals_.size() > kLimit) Halve();
  }

  std::vector<Level> Levels() const {
    std::vector<Level> levels;
    for (const Interval& interval : intervals_) {
      Level kept[] = {interval.live, interval.reserved, interval.queue, interval.last};
      std::stable_sort(kept, kept + 4, [](auto& a, auto& b) { return a.time < b.time; });
      for (const Level& level : kept)
        if (levels.empty() || !Same(levels.back(), level)) levels.push_back(level);
    }
    return levels;
  }

 private:
  static constexpr size_t kLimit = 600;
  struct Interval {
    Level live, reserved, queue, last;
  };
  static bool Same(const Level& a, const Level& b) {
    return a.time == b.time && a.live == b.live && a.reserved == b.reserved && a.queue == b.queue;
  }
  bool Together(const Interval& a, const Interval& b) const {
    return a.last.time >> shift_ == b.last.time >> shift_;
  }
  static void Merge(Interval& into, const Interval& next) {
    if (next.live.live > into.live.live) into.live = next.live;
    if (next.reserved.reserved > into.reserved.reserved) into.reserved = next.reserved;
    if (next.queue.queue > into.queue.queue) into.queue = next.queue;
    into.last = next.last;
  }
  void Halve() {
    ++shift_;
    size_t kept = 0;
    for (size_t i = 1; i < intervals_.size(); ++i) {
      if (Together(intervals_[kept], intervals_[i]))
        Merge(intervals_[kept], intervals_[i]);
      else
        intervals_[++kept] = intervals_[i];
    }
    intervals_.resize(kept + 1);
  }

  int shift_ = 8;  // an interval is 2^shift nanoseconds wide
  std::vector<Interval> intervals_;
};

// A sequence cut into at most 32 windows of `stride` items. `Window::Merge` joins neighbours.
template <typename Window>
struct Windows {
  static constexpr size_t kLimit = 32;
  std::vector<Window> windows;
  int64_t stride = 1;
  int64_t count = 0;

  void Add(const Window& item) {
    if (count == stride * int64_t{kLimit}) {
      for (size_t i = 0; i < kLimit / 2; ++i) {
        windows[i] = windows[2 * i];
        windows[i].Merge(windows[2 * i + 1]);
      }
      windows.resize(kLimit / 2);
      stride *= 2;
    }
    if ((count++ & (stride - 1)) == 0)
      windows.push_back(item);
    else
      windows.back().Merge(item);
  }
};

}  // namespace diag
