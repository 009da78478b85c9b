// What the weight-gradient kernels of every CPU solver share: the operands, the loop over boxes and the
// result.
//
// A task is a block of y's channels by a chunk of x's. Its sums are [panel][tap][channel of x][channel of y].
// When there are too few tasks, each is split along the boxes; the splits' sums are then added in order.
#pragma once

#include "cpu/pages.h"
#include "cpu/writer.h"

namespace miconv {

inline void add_to(float* total, const float* part, int64_t floats) {
  for (int64_t i = 0; i < floats; i += kLanes) store(total + i, load(total + i) + load(part + i));
}

// For each size of box: a slab of y with no gaps, and the offsets in x of its cells or of its lines. Whole
// boxes alternate with those at the edges, so all are kept.
class BoxLists {
 public:
  struct Lists {
    Box box;
    Slab y_slab;
    std::vector<int64_t> offsets;
  };

  const Lists& of(const Box& box, const View& y, const Addressing& x, bool by_lines) {
    for (const Lists& lists : known_)
      if (box.same_size(lists.box)) return lists;
    Lists& lists = known_.emplace_back(Lists{box, Slab(y, pixel_axes(), box), {}});
    for_each_position({box.size[0], box.size[1], box.size[2], by_lines ? 1 : box.size[3]},
                      [&](auto... cell) { lists.offsets.push_back(x.at(cell...)); });
    return lists;
  }

 private:
  std::vector<Lists> known_;
};

struct Task {
  Block block;
  int64_t channel, channels;  // of x, within the group
};

struct GradientPlan {
  View x, y, w;
  Axes axes;
  BoxGrid grid;
  ColumnBlocks columns;
  Scratch scratch;
  int64_t chunk, chunks, tasks, splits, taps;
  int64_t panel_vectors, pitch, panel_sums, task_sums, sums_at;
  std::vector<Pixel> entries[2];  // of one output channel's filter, for a whole chunk and for the last one

  explicit GradientPlan(const Arguments& arguments)
      : x(arguments.view("x")),
        y(arguments.view("y")),
        w(arguments.view("w")),
        axes(axes_of(arguments.geometry(), false)),
        grid(arguments),
        columns(arguments),
        scratch(arguments),
        chunk(arguments.integer("chunk")),
        chunks(ceil_div(w.size[1], chunk)),
        tasks(columns.blocks * chunks),
        splits(arguments.integer("splits")),
        taps(w.size[2] * w.size[3] * w.size[4]),
        panel_vectors(arguments.integer("panel")),
        pitch(panel_vectors * kLanes),
        panel_sums(taps * chunk * pitch),
        task_sums(ceil_div(columns.block_vectors, panel_vectors) * panel_sums),
        sums_at(scratch.reserve(task_sums)) {
    for (int last = 0; last < 2; ++last) {
      const int64_t channels = task(last ? tasks - 1 : 0).channels;
      entries[last].resize(taps * channels);
      // The result is dense, in one of two orders.
      const bool channels_last = has_adjacent_channels(w);
      for (int64_t tap = 0; tap < taps; ++tap) {
        for (int64_t c = 0; c < channels; ++c) {
          entries[last][channels_last ? tap * channels + c : c * taps + tap] = {
              (tap * channels + c) * pitch, channels_last ? tap * w.size[1] + c : c * taps + tap};
        }
      }
    }
  }

  Task task(int64_t index) const {
    const int64_t channel = index % chunks * chunk;
    return {columns.at(index / chunks), channel, std::min(chunk, w.size[1] - channel)};
  }

  const Element* x_channel(const Call& call, const Task& task) const {
    return x.data<Element>(call) + (task.block.group * w.size[1] + task.channel) * x.stride[1];
  }

  const Element* y_channel(const Call& call, const Task& task, int64_t vector) const {
    return y.data<Element>(call) + (task.block.first + vector * columns.lanes) * y.stride[1];
  }

  int64_t panels(const Task& task) const { return ceil_div(task.block.count, panel_vectors * columns.lanes); }

  void write_panel(const Call& call, const Task& task, int64_t panel, const float* sums) const {
    const std::vector<Pixel>& list = entries[task.channel + task.channels == w.size[1]];
    const int64_t skipped = panel * panel_vectors * columns.lanes;
    const int64_t count = std::min(panel_vectors * columns.lanes, task.block.count - skipped);
    Element* to =
        w.data<Element>(call) + (task.block.first + skipped) * w.stride[0] + task.channel * w.stride[1];
    store_transposed({sums, list.data(), int64_t(list.size()), count, 0}, to, w.stride[0],
                     [](int64_t, Floats v) { return v; });
  }

  // Worker task * splits + split holds the sums of one split.
  void add_splits(const Call& call) const {
    const int64_t most_panels = task_sums / panel_sums;
    call.parallel_for(tasks * most_panels, 1, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t index = item / most_panels, panel = item % most_panels,
                      at = sums_at + panel * panel_sums;
        if (panel >= panels(task(index))) continue;
        float* total = scratch.of(call, index * splits) + at;
        for (int64_t split = 1; split < splits; ++split)
          add_to(total, scratch.of(call, index * splits + split) + at, panel_sums);
        write_panel(call, task(index), panel, total);
      }
    });
  }
};

// Plan is a GradientPlan. A Worker adds one box at a time to a task's sums, and is told the next box, which
// may be empty.
template <class Plan, class Worker>
Step gradient_step(const Arguments& arguments) {
  return [plan = Plan(arguments)](const Call& call) {
    prefer_huge_pages(plan.w.data(call), plan.w.numel() * sizeof(Element));
    const int64_t workers = plan.scratch.workers(), items = plan.tasks * plan.splits;
    run_workers(call, workers, [&](int64_t index) {
      Worker worker{plan, call, plan.scratch.of(call, index)};
      float* sums = plan.scratch.of(call, index) + plan.sums_at;
      for (int64_t item = share_start(items, index, workers); item < share_start(items, index + 1, workers);
           ++item) {
        const Task task = plan.task(item / plan.splits);
        const int64_t split = item % plan.splits, end = share_start(plan.grid.boxes, split + 1, plan.splits);
        std::fill_n(sums, plan.task_sums, 0.f);
        for (int64_t box = share_start(plan.grid.boxes, split, plan.splits); box < end; ++box)
          worker.accumulate(task, plan.grid.at(box), box + 1 < end ? plan.grid.at(box + 1) : Box{}, sums);
        for (int64_t panel = 0; plan.splits == 1 && panel < plan.panels(task); ++panel)
          plan.write_panel(call, task, panel, sums + panel * plan.panel_sums);
      }
    });
    if (plan.splits > 1) plan.add_splits(call);
  };
}

}  // namespace miconv
