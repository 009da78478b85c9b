// What the forward and backward-data kernels of every CPU solver share: the operands and the loop over items.
#pragma once

#include "cpu/filter.h"
#include "cpu/pages.h"
#include "cpu/writer.h"

namespace miconv {

struct Gather {
  View source;
  Output output;
  Axes axes;
  Filter filter;
  Grid grid;
  Columns columns;
  Scratch scratch;

  explicit Gather(const Arguments& arguments)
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

// Plan is a Gather. A Worker computes one item at a time. The items are ordered by block and then by box.
template <class Plan, class Worker>
Step gather_step(const Arguments& arguments) {
  return [plan = Plan(arguments)](const Call& call) {
    for (const View* view : {&plan.output.result, &plan.output.epilogue.sums})
      prefer_huge_pages(view->data(call), view->numel() * sizeof(Element));
    const int64_t workers = plan.scratch.workers(), boxes = plan.grid.boxes,
                  items = plan.columns.blocks * boxes;
    run_workers(call, workers, [&](int64_t index) {
      Writer writer(plan.output, call, index, plan.columns.block_vectors * kLanes);
      Worker worker{plan, call, plan.scratch.of(call, index), writer};
      const int64_t first = share_start(items, index, workers), end = share_start(items, index + 1, workers);
      Item item{{}, plan.columns.at(first / boxes), {}, plan.grid.at(first % boxes), true};
      for (int64_t next = first + 1; next <= end; ++next) {
        const bool block_ends = next % boxes == 0;
        item.block = item.next_block;
        item.box = std::exchange(item.next_box, next < end ? plan.grid.at(next % boxes) : Box{});
        if (block_ends && next < end) item.next_block = plan.columns.at(next / boxes);
        if (item.fresh) writer.begin(item.block);
        worker.compute(item);
        if (block_ends || next == end) writer.end();
        item.fresh = block_ends;
      }
    });
  };
}

}  // namespace miconv
