// Which block takes which tile. A unit is one head of one sequence, and rank 0 is a unit's costliest tile.
//
// Units go in sections that fit the L2 cache, and within a section by rank. The last section is made wide enough to
// keep the GPU full while its costliest tiles finish. Within a unit, a lower rank always comes first.
#pragma once

#include "backends/gpu/work_list.hpp"

namespace clearhead::detail::ampere {

struct Schedule {
  gpu::WorkList list;  // no table when blocks can simply go by their index
  int last_section_items = 0;

  /// `later_cost` is that of all later runs, where a unit of n tiles costs n * n.
  CLEARHEAD_HOST_DEVICE gpu::WorkPlace locate(const gpu::Run& run, int item, float later_cost) const {
    const int units = run.sequences * list.heads;
    const int missing_items = last_section_items - static_cast<int>(lesser(later_cost / run.tiles, 1e9F));
    const int last_width = lesser(ceil_div(greater(missing_items, 0), run.tiles), units);

    int offset = item - run.first_item;
    int first_unit = units - last_width;
    int width = last_width;
    if (offset < first_unit * run.tiles) {
      const int full_width = greater(list.section_items / run.tiles, 1);
      first_unit = offset / run.tiles / full_width * full_width;
      width = lesser(full_width, units - last_width - first_unit);
    }
    offset -= first_unit * run.tiles;
    const int unit = first_unit + offset % width;
    return {run.first_sequence + unit / list.heads, unit % list.heads, offset / width};
  }
};

}  // namespace clearhead::detail::ampere
