#include "ordering.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

namespace sizegen::attention {
namespace {

constexpr float kAbsent = std::numeric_limits<float>::infinity();
constexpr Index kLargestTask = 1 << 14;  // points that one thread orders to the end; they fit its L2 cache

template <int kAxes>
struct Point {
  float at[kAxes];
  Id id;
};

// Moves the points for which goes_first holds to the front. No branch depends on a point, since half of
// those would be mispredicted.
template <class Point, class GoesFirst>
Point* partition(Point* first, Point* last, GoesFirst goes_first) {
  Point* boundary = first;
  for (Point* next = first; next != last; ++next) {
    const Point point = *next;
    *next = *boundary;
    *boundary = point;
    boundary += goes_first(point);
  }
  return boundary;
}

// std::nth_element along an axis, a few times faster.
template <class Point>
void select(Point* first, Point* cut, Point* last, int axis) {
  constexpr int kMostRounds = 24, kMostSamples = 63;
  for (int round = 0; round < kMostRounds && last - first > 8 && first < cut && cut < last; ++round) {
    const Index count = last - first, samples = count < 512 ? 3 : count < 8192 ? 15 : kMostSamples;
    float sample[kMostSamples];
    for (Index i = 0; i < samples; ++i) sample[i] = first[(2 * i + 1) * count / (2 * samples)].at[axis];
    float* const estimate = sample + (cut - first) * samples / count;
    std::nth_element(sample, estimate, sample + samples);
    const float pivot = *estimate;
    Point* boundary = partition(first, last, [=](const Point& point) { return point.at[axis] < pivot; });
    if (boundary == first) {
      boundary = partition(first, last, [=](const Point& point) { return point.at[axis] <= pivot; });
      if (cut <= boundary) return;  // among equal points
    }
    (cut < boundary ? last : first) = boundary;
  }
  if (first < cut && cut < last)
    std::nth_element(first, cut, last,
                     [=](const Point& a, const Point& b) { return a.at[axis] < b.at[axis]; });
}

template <int kAxes>
struct Node {
  Point<kAxes>*first, *last;

  Index size() const { return last - first; }

  int longest_axis() const {
    float low[kAxes], high[kAxes];
    std::fill_n(low, kAxes, kAbsent);
    std::fill_n(high, kAxes, -kAbsent);
    for (const Point<kAxes>* point = first; point != last; ++point) {
      if (point->at[0] == kAbsent) continue;
      for (int axis = 0; axis < kAxes; ++axis)
        low[axis] = std::min(low[axis], point->at[axis]), high[axis] = std::max(high[axis], point->at[axis]);
    }
    int longest = 0;
    for (int axis = 1; axis < kAxes; ++axis)
      if (high[axis] - low[axis] > high[longest] - low[longest]) longest = axis;
    return longest;
  }

  std::pair<Node, Node> split() const {
    Index half = kTileRows;
    while (2 * half < size()) half *= 2;
    select(first, first + half, last, longest_axis());
    return {{first, first + half}, {first + half, last}};
  }

  void finish(Id* order) const {
    if (size() > kTileRows) {
      const auto [left, right] = split();
      left.finish(order);
      return right.finish(order + left.size());
    }
    // Each id goes to its rank, which costs less than the mispredictions of a sort.
    Id ids[kTileRows];
    for (Index i = 0; i < kTileRows; ++i) ids[i] = i < size() ? first[i].id : std::numeric_limits<Id>::max();
    for (Index i = 0; i < size(); ++i) {
      int rank = 0;
      for (const Id other : ids) rank += other < ids[i];
      order[rank] = ids[i];
    }
  }
};

template <int kAxes>
void order_in(const Array& source, const std::vector<Index>& bounds, Id* order, ThreadPool pool) {
  const Index samples = source.size[1], tokens = source.size[2], total = samples * tokens;
  const std::unique_ptr<Point<kAxes>[]> points(new Point<kAxes>[total]);
  parallel_for(pool, (total + kLargestTask - 1) / kLargestTask, [&](Index task, int, Interrupt&) {
    Index sample = task * kLargestTask / tokens, token = task * kLargestTask % tokens;
    for (Index index = task * kLargestTask; index < std::min(total, (task + 1) * kLargestTask); ++index) {
      const float* from =
          reinterpret_cast<const float*>(source.data) + sample * source.stride[1] + token * source.stride[2];
      Point<kAxes> point{{}, static_cast<Id>(token)};
      bool finite = true;
      for (int axis = 0; axis < kAxes && axis < source.size[3]; ++axis)
        finite &= std::isfinite(point.at[axis] = from[axis * source.stride[3]]);
      if (!finite) std::fill_n(point.at, kAxes, kAbsent);
      points[index] = point;
      if (++token == tokens) token = 0, ++sample;
    }
  });

  std::vector<Node<kAxes>> large, small;
  const auto keep = [&](Node<kAxes> node) { (node.size() > kLargestTask ? large : small).push_back(node); };
  for (Index sample = 0; sample < samples; ++sample)
    for (std::size_t run = 0; run + 1 < bounds.size(); ++run)
      keep({points.get() + sample * tokens + bounds[run], points.get() + sample * tokens + bounds[run + 1]});
  while (!large.empty()) {
    std::vector<std::pair<Node<kAxes>, Node<kAxes>>> halves(large.size());
    parallel_for(pool, large.size(),
                 [&](Index index, int, Interrupt&) { halves[index] = large[index].split(); });
    large.clear();
    for (const auto& [left, right] : halves) keep(left), keep(right);
  }
  parallel_for(pool, small.size(), [&](Index index, int, Interrupt&) {
    small[index].finish(order + (small[index].first - points.get()));
  });
}

}  // namespace

void order_points(const Array& points, const std::vector<Index>& bounds, Id* order, ThreadPool pool) {
  (points.size[3] <= 3 ? order_in<3> : order_in<7>)(points, bounds, order, pool);
}

}  // namespace sizegen::attention
