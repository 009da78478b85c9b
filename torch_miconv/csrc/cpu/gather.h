// What the forward and backward-data kernels of every CPU solver share: the operands and the loop over items.
#pragma once

#include <atomic>

#include "cpu/filter.h"
#include "cpu/pages.h"
#include "cpu/writer.h"

namespace miconv {

struct GatherPlan {
  View source;
  Output output;
  Axes axes;
  Filter filter;
  BoxGrid grid;
  ColumnBlocks columns;
  Scratch scratch;

  explicit GatherPlan(const Arguments& arguments)
      : source(arguments.view("source")),
        output(arguments),
        axes(axes_of(arguments.geometry(), arguments.integer("backward"))),
        filter(arguments, axes),
        grid(arguments),
        columns(arguments),
        scratch(arguments) {}

  const Element* source_channel(const Call& call, int64_t channel) const {
    return source.data<Element>(call) + channel * source.stride[1];
  }
};

struct Item {
  Block block, next_block;
  Box box, next_box;  // the next box is empty after a worker's last item
  bool fresh;         // whether it is the worker's first item of the block
};

// Each worker's range of items. The first is the worker's own, and any worker may claim the rest.
class Shares {
 public:
  Shares(int64_t items, int64_t workers) : shares_(workers) {
    for (int64_t i = 0; i < workers; ++i)
      shares_[i].next = share_start(items, i, workers) + 1,
      shares_[i].end = share_start(items, i + 1, workers);
  }

  // Returns -1 once the range is used up.
  int64_t claim(int64_t worker) {
    const int64_t item = shares_[worker].next.fetch_add(1, std::memory_order_relaxed);
    return item < shares_[worker].end ? item : -1;
  }

 private:
  struct alignas(kLineBytes) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares_;
};

// Plan is a GatherPlan. A Worker computes one item at a time. The items are ordered by block and then by box.
// Cores differ in speed, so a worker that is done helps the others, unless it adds up moments: those would
// depend on who took which item.
template <class Plan, class Worker>
Step gather_step(const Arguments& arguments) {
  return [plan = Plan(arguments)](const Call& call) {
    for (const View* view : {&plan.output.result, &plan.output.epilogue.sums})
      prefer_huge_pages(view->data(call), view->numel() * sizeof(Element));
    const int64_t workers = plan.scratch.workers(), boxes = plan.grid.boxes,
                  items = plan.columns.blocks * boxes;
    Shares shares(items, workers);
    run_workers(call, workers, [&](int64_t index) {
      Writer writer(plan.output, call, index, plan.columns.block_vectors * kLanes);
      Worker worker{plan, call, plan.scratch.of(call, index), writer};
      int64_t held_block = -1;
      for (int64_t turn = 0; turn < (plan.output.moments ? 1 : workers); ++turn) {
        const int64_t owner = (index + turn) % workers;
        for (int64_t now = turn ? shares.claim(owner) : share_start(items, index, workers), next; now >= 0;
             now = next) {
          next = shares.claim(owner);
          const Item item{plan.columns.at(now / boxes), plan.columns.at(std::max(now, next) / boxes),
                          plan.grid.at(now % boxes), next < 0 ? Box{} : plan.grid.at(next % boxes),
                          now / boxes != held_block};
          if (item.fresh && held_block >= 0) writer.end();
          if (item.fresh) writer.begin(item.block);
          held_block = now / boxes;
          worker.compute(item);
        }
      }
      writer.end();
    });
  };
}

}  // namespace miconv
