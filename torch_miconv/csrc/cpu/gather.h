// What the forward and backward-data kernels of every CPU solver share: the operands and the loop over items.
#pragma once

#include "cpu/filter.h"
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

// Plan is a Gather. A Worker computes one item at a time; `fresh` marks its first box of a block.
template <class Plan, class Worker>
Step gather_step(const Arguments& arguments) {
  return [plan = Plan(arguments)](const Call& call) {
    run_workers(call, plan.scratch.workers(), [&](int64_t index) {
      Writer writer(plan.output, call, index, plan.columns.block_vectors * kLanes);
      Worker worker{plan, call, plan.scratch.of(call, index), writer};
      for_each_stretch(plan.columns.blocks, plan.grid.boxes, index, plan.scratch.workers(),
                       [&](int64_t block_index, int64_t first, int64_t end) {
                         const Block block = plan.columns.at(block_index);
                         writer.begin(block);
                         for (int64_t box = first; box < end; ++box) worker.compute(block, box, box == first);
                         writer.end();
                       });
    });
  };
}

}  // namespace miconv
