// Runs the passes and finishers of common/channel_pass.h on the CPU. channel_walk.py describes the two walks.
#pragma once

#include "common/channel_pass.h"
#include "cpu/access.h"
#include "cpu/pages.h"

namespace miconv {

class CpuWalk {
 public:
  template <template <class> class Pass, class T>
  static Step pass(const Arguments& arguments) {
    using Access = CpuAccess<T>;
    std::vector<View> written;
    for (const char* name : {"result", "t", "dx"}) {
      if (const View view = arguments.view(name); view.slot >= kFirstOutputSlot) written.push_back(view);
    }
    return [written, walk = CpuWalk(arguments), bind = Pass<Access>::prepare(arguments),
            partials = arguments.view("partials")](const Call& call) {
      for (const View& view : written) prefer_huge_pages(view.data(call), view.numel() * sizeof(T));
      auto* sink = partials.data<typename Access::S>(call);
      const int64_t tasks = walk.chunks_ * walk.pieces_ * (walk.planes_ ? walk.channels_ : 1);
      const int64_t grain = ceil_div(kGrainElements * tasks, walk.rows_ * walk.width_);
      call.parallel_for(walk.samples_ * tasks, grain, [&, pass = bind(call)](int64_t begin, int64_t end) {
        for (int64_t sample = begin / tasks; sample * tasks < end; ++sample) {
          const int64_t first = std::max<int64_t>(begin - sample * tasks, 0),
                        last = std::min(end - sample * tasks, tasks);
          walk.planes_ ? walk.over_planes<Access>(pass, sink, sample, first, last)
                       : walk.over_columns<Access>(pass, sink, sample, first, last);
        }
      });
    };
  }

  template <class Finisher>
  static Step finisher(const Arguments& arguments) {
    return [bind = Finisher::prepare(arguments)](const Call& call) {
      const Finisher job = bind(call);
      const auto& layout = job.layout;
      const int64_t grain = ceil_div(kGrainPartials, layout.rows * layout.per_row + kPartialsPerWrite);
      call.parallel_for(layout.channels, grain, [&](int64_t begin, int64_t end) {
        for (int64_t channel = begin; channel < end; ++channel) {
          const auto context = job.context(channel);
          typename Finisher::Total total{};
          for (int64_t row = 0; row < layout.rows; ++row)
            for (int64_t item = 0; item < layout.per_row; ++item)
              total = total + job.read(layout.at(channel, row, item), context);
          job.write(channel, total, context);
        }
      });
    };
  }

 private:
  // Less work than a grain is not worth waking a thread for.
  static constexpr int64_t kGrainElements = 32768, kGrainPartials = 8192, kPartialsPerWrite = 12;
  static constexpr int kPieceVectors = 64;  // as _CPU_PIECE_VECTORS in channel_walk.py
  static constexpr int64_t kStripRows = 4, kAheadElements = 1024;

  // A sample is [rows, width], and `inner` neighbours share a channel. Rows are cut into chunks, and either
  // each row or each plane into pieces.
  bool planes_;
  int64_t samples_, rows_, width_, inner_, channels_, chunks_, pieces_;

  explicit CpuWalk(const Arguments& arguments)
      : planes_(arguments.integer("planes")),
        samples_(arguments.integer("samples")),
        rows_(arguments.integer("rows")),
        width_(arguments.integer("width")),
        inner_(arguments.integer("inner")),
        channels_(arguments.integer("channels")),
        chunks_(arguments.integer("chunks")),
        pieces_(arguments.integer("pieces")) {}

  // Where part `index` begins when `total` is shared evenly among `parts`.
  static int64_t share(int64_t total, int64_t index, int64_t parts) {
    return total / parts * index + std::min(index, total % parts);
  }

  // A task is a chunk of rows and a piece of one channel's plane in each. It leaves a vector of partials.
  template <class Access, class Pass>
  void over_planes(const Pass pass, typename Access::S* partials, int64_t sample, int64_t begin,
                   int64_t end) const {
    constexpr int lanes = Access::kLanes;
    const int64_t vectors = ceil_div(inner_, lanes);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t piece = task % pieces_, channel = task / pieces_ % channels_,
                    chunk = task / pieces_ / channels_;
      const int64_t first = share(vectors, piece, pieces_) * lanes;
      const int64_t last = std::min(inner_, share(vectors, piece + 1, pieces_) * lanes);
      const auto scalars = pass.constants(channel, sample);
      Constants<typename Access::Vector, Pass::kConstants> constants{};
      for (int i = 0; i < Pass::kConstants; ++i) constants.values[i] = Access::splat(scalars.values[i]);
      typename Pass::Tally tally{};
      for (int64_t row = share(rows_, chunk, chunks_), stop = share(rows_, chunk + 1, chunks_); row < stop;
           ++row) {
        const int64_t plane = (sample * rows_ + row) * width_ + channel * inner_;
        for (int64_t at = first; at < last; at += lanes) {
          const typename Access::Spot spot{plane + at, int(std::min<int64_t>(lanes, last - at)),
                                           kAheadElements};
          pass.visit(spot, pass.load(spot), constants, tally);
        }
      }
      if constexpr (kTallies<Pass>) {
        for (int lane = 0; partials && lane < lanes; ++lane)
          write_partial(tally.lane(lane), partials, (sample * chunks_ + chunk) * pieces_ + piece,
                        channel * lanes + lane, channels_ * lanes);
      }
    }
  }

  // A task is a chunk of rows and the same piece of each. It leaves a partial for each column of the piece.
  template <class Access, class Pass>
  void over_columns(const Pass pass, typename Access::S* partials, int64_t sample, int64_t begin,
                    int64_t end) const {
    constexpr int lanes = Access::kLanes;
    Constants<typename Access::Vector, Pass::kConstants> table[kPieceVectors];
    typename Pass::Tally tallies[kPieceVectors];
    const int64_t ahead = std::max(kStripRows, kAheadElements / width_) * width_;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t piece = task / chunks_, chunk = task % chunks_, all_vectors = ceil_div(width_, lanes);
      const int64_t first = share(all_vectors, piece, pieces_) * lanes;
      const int columns = int(std::min(width_, share(all_vectors, piece + 1, pieces_) * lanes) - first);
      const int vectors = ceil_div(columns, lanes);
      if (Pass::kConstants && (task == begin || chunk == 0)) {
        table[vectors - 1] = {};
        for (int column = 0; column < columns; ++column) {
          const auto scalars = pass.constants((first + column) / inner_ % channels_, sample);
          for (int i = 0; i < Pass::kConstants; ++i)
            table[column / lanes].values[i][column % lanes] = scalars.values[i];
        }
      }
      std::fill_n(tallies, vectors, typename Pass::Tally{});
      const int64_t stop = share(rows_, chunk + 1, chunks_), width = width_;
      for (int64_t top = share(rows_, chunk, chunks_); top < stop; top += kStripRows) {
        for (int vector = 0; vector < vectors; ++vector) {
          const auto constants = table[vector];
          auto tally = tallies[vector];
          typename Access::Spot spot{(sample * rows_ + top) * width + first + vector * lanes,
                                     std::min(lanes, columns - vector * lanes), ahead, sample * rows_ + top};
          for (int64_t left = std::min(kStripRows, stop - top); left > 0;
               --left, spot.offset += width, ++spot.pixel)
            pass.visit(spot, pass.load(spot), constants, tally);
          tallies[vector] = tally;
        }
      }
      if constexpr (kTallies<Pass>) {
        for (int column = 0; partials && column < columns; ++column)
          write_partial(tallies[column / lanes].lane(column % lanes), partials, sample * chunks_ + chunk,
                        first + column, width_);
      }
    }
  }
};

}  // namespace miconv
