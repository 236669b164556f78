// Reductions over a tile or a coalesced group.
#pragma once
#include <cooperative_groups/scan.h>

namespace cooperative_groups {

template <class T, class Combine>
T reduce(const coalesced_group& group, T value, Combine combine) {
  return group.shfl(inclusive_scan(group, value, combine), group.size() - 1);
}

}  // namespace cooperative_groups
