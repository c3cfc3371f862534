// Any traced formula. It interprets the code of instruction.h, strip by strip, so it needs no compiler.
//
// The code has four sections, which end at the numbers `rows`, `shared`, `forward` and `backward`: what
// depends on no key, what depends on no head, what gives the logits, and what gives the gradients. The
// formula's own operands come first.

#include "cpu/attention/strips.h"
#include "cpu/attention/table.h"
#include "cpu/attention/term.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

template <class Visit>
SIZEGEN_INLINE void with_stored_type(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::kFloat32: return visit(float{});
    case Dtype::kFloat64: return visit(double{});
    case Dtype::kInt32: return visit(std::int32_t{});
    case Dtype::kInt64: return visit(std::int64_t{});
    default: return visit(std::uint8_t{});
  }
}

// Calls visit(stored, wanted) with one value of each type. Both are floats, or else neither is.
template <class Visit>
SIZEGEN_INLINE void with_types(Dtype dtype, Type type, Visit visit) {
  with_stored_type(dtype, [&](auto stored) {
    using Stored = decltype(stored);
    with_type(type, [&](auto wanted) {
      if constexpr (std::is_integral_v<Stored> == std::is_integral_v<decltype(wanted)>)
        visit(Stored{}, wanted);
    });
  });
}

// Reads `count` values of a column. If it is shorter, its last one repeats.
void read_column(const Matrix& column, Type type, Index count, void* values) {
  with_types(column.dtype, type, [&](auto stored, auto wanted) {
    const auto* from = reinterpret_cast<const decltype(stored)*>(column.data);
    for (Index row = 0; row < count; ++row)
      static_cast<decltype(wanted)*>(values)[row] = from[row_offset(column, smaller(row, column.rows - 1))];
  });
}

// Calls function(query, key) for each pair.
template <class T, class Function>
SIZEGEN_INLINE void with_keys(const Strip strip, const T* keys, Function function) {
  for (int key = 0; key < strip.keys; ++key) {
    const T* const line = strip.input<T>(0, key);
    map_line(static_cast<T*>(strip.result) + key * kTileRows, line, line, line,
             [function, own = keys[key]](T query, T, T) { return function(query, own); });
  }
}

SIZEGEN_INLINE Floats defined(Floats part, Floats gradient) { return part == part ? part : gradient * 0; }

// What an instruction keeps for a block.
struct State {
  Matrix source;       // a column of the queries, or a table
  void* values;        // a column of the keys, or a padded copy of a short table
  float* sums;         // for each row or key of the block
  double* table_sums;  // of a table, or of one of its columns
  float* lanes;        // the sums of the current rows
  Histogram<double> histogram;
};

class FormulaTerm final : public Term {
 public:
  FormulaTerm(const TermContext& context, const TermInputs& inputs)
      : context_(context),
        code_(reinterpret_cast<const Instruction*>(inputs.operand("code").values.data)),
        constants_(reinterpret_cast<const std::int64_t*>(inputs.operand("constants").values.data)),
        rows_end_(static_cast<int>(inputs.number("rows"))),
        shared_end_(static_cast<int>(inputs.number("shared"))),
        forward_end_(static_cast<int>(inputs.number("forward"))),
        backward_end_(static_cast<int>(inputs.number("backward"))),
        scaled_(static_cast<int>(inputs.number("scaled"))),
        registers_(context.scratch.zeros(static_cast<Index>(inputs.number("lines")) * kTileRows)),
        shared_(context, static_cast<Index>(inputs.number("shared_tiles"))),
        states_(static_cast<State*>(context.scratch.bytes(backward_end_ * sizeof(State)))) {
    for (int place = 0; place < backward_end_; ++place)
      prepare(code_[place], inputs.operands[code_[place].operand], states_[place] = State{});
  }

  void begin_rows(const Tile& tile) override {
    Tile line = tile;
    line.keys = 1;
    run(0, rows_end_, line);
  }

  void add(const Tile& tile, float* logits) override {
    logits_ = logits;
    run(shared_.are_filled() ? shared_end_ : rows_end_, forward_end_, tile);
  }

  // The last instruction adds its input number `scaled`, a whole tile, times the other, which is one number.
  Multiple as_multiple(const Tile& tile) override {
    if (scaled_ < 0) return {};
    run(shared_.are_filled() ? shared_end_ : rows_end_, forward_end_ - 1, tile);
    const Register* const inputs = code_[forward_end_ - 1].inputs;
    const float* const start = inputs[scaled_].store == Store::shared ? shared_.at(tile) : registers_;
    return {start + Index{inputs[scaled_].offset} * kTileRows,
            registers_[Index{inputs[1 - scaled_].offset} * kTileRows]};
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    gradients_ = const_cast<float*>(logit_gradients);  // see `Logits::differentiate`
    run(forward_end_, backward_end_, tile);
  }

  void end_rows(const Tile& tile) override {
    for (int place = forward_end_; place < backward_end_; ++place) {
      const State& state = states_[place];
      if (!state.lanes) continue;
      for (int row = 0; row < tile.rows; ++row) {
        const float sum = code_[place].sign * state.lanes[row];
        state.sums ? void(state.sums[tile.row + row] = sum) : void(*state.table_sums += sum);
      }
      __builtin_memset(state.lanes, 0, kTileRows * sizeof(float));
    }
  }

  void end_block() override {
    for (int place = forward_end_; place < backward_end_; ++place) {
      const State& state = states_[place];
      if (code_[place].operation == Operation::to_table && state.table_sums)
        for (Index entry = 0; entry < state.source.columns; ++entry)
          state.table_sums[entry] = state.histogram.total(entry);
      if (code_[place].operation == Operation::to_key && code_[place].sign < 0)
        for (Index key = 0; key < context_.block.keys; ++key) state.sums[key] = -state.sums[key];
    }
  }

 private:
  void prepare(const Instruction& instruction, const Operand& operand, State& state) const {
    const Block& block = context_.block;
    Arena& scratch = context_.scratch;
    const auto column = [&](const Matrix& matrix) { return take_columns(matrix, instruction.column, 1); };
    switch (instruction.operation) {
      case Operation::query: state.source = column(block_rows(operand.values, block)); return;
      case Operation::head: state.source = column(context_.parameters(operand.values)); return;
      case Operation::key:
      case Operation::query_less_key:
      case Operation::key_less_query:
        state.values = scratch.bytes(block.keys * sizeof(double));
        return read_column(column(block_keys(operand.values, block, block.head)), instruction.type,
                           block.keys, state.values);
      case Operation::look_up:
        state.source = context_.parameters(operand.values);
        if (state.source.columns > kMostPermutedVectors * kLanes) return;
        if (instruction.type != Type::float32 && instruction.type != Type::int32) return;
        state.values = allocate_table(scratch, state.source.columns);
        return read_column(transposed(state.source), instruction.type, state.source.columns, state.values);
      case Operation::to_query:
        state.sums =
            context_.deferred.floats(transposed(column(block_rows(operand.gradient, block))), block.rows);
        state.lanes = scratch.zeros(kTileRows);
        return;
      case Operation::to_key:
        state.sums = context_.deferred.floats(
            transposed(column(block_keys(operand.gradient, block, block.head))), block.keys);
        return;
      case Operation::to_head:
        state.table_sums = context_.deferred.doubles(column(context_.parameters(operand.gradient)));
        state.lanes = scratch.zeros(kTileRows);
        return;
      case Operation::to_table:
        state.source = context_.parameters(operand.gradient);
        // Clearing and committing a long table would cost more than listing what each pair adds to it.
        if (state.source.columns > block.rows * block.keys / 4) return;
        state.table_sums = context_.deferred.doubles(state.source);
        state.histogram = Histogram<double>(scratch, state.source.columns);
        return;
      default: return;
    }
  }

  void run(int first, int end, const Tile& tile) {
    for (int key = 0; key < tile.keys; key += kStripKeys) {
      const Tile part{tile.row, tile.rows, tile.width, tile.key + key,
                      static_cast<int>(smaller(kStripKeys, tile.keys - key))};
      // By store: where this strip begins.
      float* const starts[] = {registers_,
                               registers_,
                               registers_,
                               shared_.at(tile),
                               logits_ ? logits_ + key * kTileRows : nullptr,
                               gradients_ ? gradients_ + key * kTileRows : nullptr};
      const auto address = [&](Register own) {
        return starts[static_cast<int>(own.store)] + Index{own.offset + key * own.lines_per_key} * kTileRows;
      };
      for (int place = first; place < end; ++place) {
        const Instruction& instruction = code_[place];
        Strip strip{part.keys, address(instruction.result), {}, {}};
        for (int which = 0; which < 3; ++which) {
          strip.inputs[which] = address(instruction.inputs[which]);
          strip.steps[which] = instruction.inputs[which].store == Store::line ? 0 : kTileRows;
        }
        execute(instruction, states_[place], part, strip, starts[static_cast<int>(Store::gradients)]);
      }
    }
  }

  void execute(const Instruction& instruction, State& state, const Tile& part, const Strip strip,
               const float* gradients) {
    float* const result = static_cast<float*>(strip.result);
    const auto input = [&](int which, int key, int lane) {
      return load(strip.input<float>(which, key) + lane);
    };
    const auto product = [&](int key, int lane, int cell) __attribute__((always_inline)) {
      return defined(input(0, key, lane) * input(1, key, lane), load(gradients + cell));
    };
    switch (instruction.operation) {
      case Operation::constant:
        return with_type(instruction.type, [&](auto own) {
          using T = decltype(own);
          using Wide = std::conditional_t<std::is_integral_v<T>, std::int64_t, double>;
          const T constant = static_cast<T>(load_as<Wide>(constants_ + instruction.column));
          for (int lane = 0; lane < kTileRows; ++lane) static_cast<T*>(strip.result)[lane] = constant;
        });
      case Operation::query:
        return read_column(take_rows(state.source, part.row, part.rows), instruction.type, kTileRows, result);
      case Operation::head: return read_column(state.source, instruction.type, kTileRows, result);
      case Operation::key:
      case Operation::query_less_key:
      case Operation::key_less_query:
        return with_type(instruction.type, [&](auto own) {
          spread(instruction.operation, strip, static_cast<const decltype(own)*>(state.values) + part.key);
        });
      case Operation::look_up: return look_up_entries(instruction.type, state, strip);
      case Operation::add_to_logits:
        return for_each_vector(part, [&](int key, int lane, int cell) {
          store(result + cell, fma(input(0, key, lane), input(1, key, lane), load(result + cell)));
        });
      case Operation::set_logits:
        return for_each_vector(
            part, [&](int key, int lane, int cell) { store(result + cell, input(0, key, lane)); });
      case Operation::hide:
        return for_each_vector(part, [&](int key, int lane, int cell) {
          store(result + cell, Ints(input(0, key, lane)) != 0 ? load(result + cell) : splat(-kInfinity));
        });
      case Operation::to_query:
      case Operation::to_head:
        for (int lane = 0; lane < part.width; lane += kLanes) {
          Floats sum = {};
          for (int key = 0; key < part.keys; ++key) sum += product(key, lane, key * kTileRows + lane);
          accumulate(state.lanes + lane, sum);
        }
        return;
      case Operation::to_key: return add_key_sums(part, state.sums + part.key, product);
      case Operation::to_table: return add_to_table(state, part, strip, gradients);
      case Operation::to_score:
        return for_each_vector(part, [&](int key, int lane, int cell) {
          const Floats gradient = load(result + cell);
          store(result + cell, gradient == 0 ? gradient : defined(input(0, key, lane), gradient));
        });
      default:
        return with_type(instruction.input_type,
                         [&](auto own) { compute<decltype(own)>(instruction, strip); });
    }
  }

  template <class T>
  static void spread(Operation operation, const Strip& strip, const T* keys) {
    using R = Ring<T>;
    if (operation == Operation::key) return with_keys(strip, keys, [](T, T key) { return key; });
    if (operation == Operation::query_less_key)
      return with_keys(strip, keys, [](T query, T key) { return R(query) - R(key); });
    with_keys(strip, keys, [](T query, T key) { return R(key) - R(query); });
  }

  static void look_up_entries(Type type, const State& state, const Strip strip) {
    const Matrix table = state.source;
    const int last = static_cast<int>(table.columns - 1);
    if (state.values) {
      return with_table_vectors<kMostPermutedVectors>(table.columns, [&](auto vectors) {
        map_vectors(strip, [last, entries = static_cast<const float*>(state.values)](Floats index) {
          return look_up<decltype(vectors)::value>(entries, limit(Ints(index), last));
        });
      });
    }
    if (table.dtype == Dtype::kFloat32 && type == Type::float32 && table.column_stride == 1) {
      return map_vectors(strip, [last, entries = reinterpret_cast<const float*>(table.data)](Floats index) {
        return gather(entries, limit(Ints(index), last));
      });
    }
    with_types(table.dtype, type, [&](auto stored, auto wanted) {
      const auto* entries = reinterpret_cast<const decltype(stored)*>(table.data);
      map<decltype(wanted), std::uint32_t>(
          strip, [=](std::uint32_t index) { return entries[smaller(index, last) * table.column_stride]; });
    });
  }

  void add_to_table(State& state, const Tile& part, const Strip strip, const float* gradients) const {
    float *const indices = context_.spare, *const addends = indices + kStripKeys * kTileRows;
    const int last = static_cast<int>(state.source.columns - 1);
    for_each_vector(part, [&](int key, int lane, int cell) {
      store(indices + cell, Floats(limit(Ints(load(strip.input<float>(0, key) + lane)), last)));
      store(addends + cell, defined(load(strip.input<float>(1, key) + lane), load(gradients + cell)));
    });
    if (state.table_sums)
      return state.histogram.add(part, indices, [=](int first, int lane) { return addends[first + lane]; });
    Matrix entries = state.source;
    entries.columns = part.keys * part.rows;
    Id* ids = context_.deferred.ids(entries.columns);
    entries.column_ids = ids;
    double* sums = context_.deferred.doubles(entries);
    for (int key = 0; key < part.keys; ++key) {
      for (int cell = key * kTileRows; cell < key * kTileRows + part.rows; ++cell)
        *ids++ = load_as<Id>(indices + cell), *sums++ = addends[cell];
    }
  }

  const TermContext& context_;
  const Instruction* const code_;
  const std::int64_t* const constants_;  // the bits of an int64 or of a double
  const int rows_end_, shared_end_, forward_end_, backward_end_, scaled_;
  float* const registers_;
  const SharedTiles shared_;
  State* const states_;
  float *logits_ = nullptr, *gradients_ = nullptr;
};

Sharing sharing(const TermInputs& inputs) {
  return {static_cast<int>(inputs.number("shared_tiles")), static_cast<int>(inputs.number("shared_cost"))};
}

}  // namespace

extern const TermKind formula_term{make_term<FormulaTerm>, sharing};

}  // namespace sizegen::attention::SIZEGEN_ISA
