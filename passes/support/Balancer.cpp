#include "passes/support/Balancer.h"

namespace reshard {
namespace {

/// A smaller share costs more in bookkeeping than it evens out.
constexpr int64_t leastShareBytes = 4096;

int64_t rowsPerUnit(const Load &load) {
  return std::min(ceilDiv(leastShareBytes, load.rowBytes), load.rows.size());
}

} // namespace

double levelOf(std::span<const double> heights, std::span<const double> widths,
               double amount) {
  std::vector<std::pair<double, double>> vessels;
  vessels.reserve(heights.size());
  for (size_t i = 0; i < heights.size(); ++i)
    vessels.emplace_back(heights[i], widths[i]);
  std::ranges::sort(vessels);
  double width = 0;
  for (auto [height, own] : vessels) {
    // Those that are above the level already have no part in it.
    if (width > 0 && height >= amount / width)
      break;
    amount += height * own;
    width += own;
  }
  return amount / width;
}

void Balancer::fill(size_t member, int64_t level, const Load &load, Share &rest,
                    std::vector<Share> &shares) {
  int64_t unit = rowsPerUnit(load);
  int64_t room = level - carried[member];
  if (room * 2 < std::min(unit, rest.rows.size()) * load.rowBytes)
    return;
  int64_t rows = std::max(unit, (room + load.rowBytes / 2) / load.rowBytes);
  if (rest.rows.size() - rows < unit)
    rows = rest.rows.size();
  shares.push_back(
      {rest.load, {rest.rows.lo, rest.rows.lo + rows}, ranks[member]});
  rest.rows.lo += rows;
  carried[member] += rows * load.rowBytes;
}

int64_t Balancer::levelFor(std::span<const Load> loads) {
  int64_t total = 0;
  int64_t unit = 0;
  for (const Load &load : loads) {
    total += load.rows.size() * load.rowBytes;
    unit = std::max(unit, rowsPerUnit(load) * load.rowBytes);
  }
  // Making up for more than one unit would leave these loads uneven instead.
  int64_t least = std::ranges::min(carried);
  for (int64_t &bytes : carried) {
    bytes = std::min(bytes - least, unit);
    total += bytes;
  }
  return ceilDiv(total, std::ssize(ranks));
}

std::vector<Share> Balancer::distribute(std::span<const Load> loads) {
  int64_t level = levelFor(loads);

  std::vector<Share> shares;
  std::vector<Share> rests;
  for (const Load &load : loads) {
    Share &rest = rests.emplace_back(Share{rests.size(), load.rows});
    if (!load.preferred || !contains(ranks, *load.preferred))
      continue;
    // Being a little uneven is cheaper than a hop to another rank.
    int64_t slack = rowsPerUnit(load) * load.rowBytes / 2;
    fill(std::ranges::lower_bound(ranks, *load.preferred) - ranks.begin(),
         level + slack, load, rest, shares);
  }

  size_t member = 0;
  for (Share &rest : rests) {
    const Load &load = loads[rest.load];
    while (!rest.rows.empty()) {
      fill(member, level, load, rest, shares);
      // Rounding can leave work over when every rank is at the level.
      if (!rest.rows.empty() && ++member == ranks.size()) {
        member = 0;
        level += ceilDiv(rowsPerUnit(load) * load.rowBytes, 2);
      }
    }
  }
  std::ranges::stable_sort(shares, {}, &Share::load);
  return shares;
}

} // namespace reshard
