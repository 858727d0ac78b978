// Levels work over a set of ranks.

#ifndef RESHARD_PASSES_SUPPORT_BALANCER_H
#define RESHARD_PASSES_SUPPORT_BALANCER_H

#include "runtime/plan/Box.h"
#include "runtime/plan/RankSets.h"

#include <optional>

namespace reshard {

/// Work that can be split between rows.
struct Load {
  Range rows;
  int64_t rowBytes = 0;
  /// A rank that can do it for free, and so takes what it has room for.
  std::optional<Rank> preferred;
};

struct Share {
  /// An index into the loads.
  size_t load = 0;
  Range rows;
  Rank rank = 0;
};

/// The level that `amount` reaches when it is poured into vessels of these
/// widths, which are filled to these heights.
double levelOf(std::span<const double> heights, std::span<const double> widths,
               double amount);

/// Fills ranks in order up to a common level, so that neighbouring loads land
/// on one rank and each rank deals with few others. Ranks that got a little
/// more in one call get a little less in the next.
class Balancer {
public:
  explicit Balancer(Ranks ranks) : ranks(ranks), carried(ranks.size()) {}

  /// The shares of a load divide its rows, in order.
  std::vector<Share> distribute(std::span<const Load> loads);

private:
  int64_t levelFor(std::span<const Load> loads);
  /// Gives the member as much of `rest` as it has room for.
  void fill(size_t member, int64_t level, const Load &load, Share &rest,
            std::vector<Share> &shares);

  Ranks ranks;
  std::vector<int64_t> carried;
};

/// Of a link's load, as a share of what all should have. It is steep, so that
/// the sum over all links falls when the busiest are relieved.
inline double strainOf(double share) {
  for (int i = 0; i < 4; ++i)
    share *= share;
  return share;
}

} // namespace reshard

#endif // RESHARD_PASSES_SUPPORT_BALANCER_H
