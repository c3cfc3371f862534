// Thins a tile's list of keys. The plan keeps whole boxes of keys, of which the tile sees about a third.

#include "kernels.h"
#include "logits.h"

namespace sizegen::attention::SIZEGEN_ISA {

Index sift(const Problem& problem, const Block& block, Workspace workspace, Id* kept) {
  Logits logits(problem, block, workspace, Product::kLeftOut);
  float* const cells = workspace.scratch.floats(kTileCells);
  Index count = 0;
  for_each_row_tile(block.rows, [&](const Tile& rows) {
    logits.begin_rows(rows);
    for_each_key_tile(block, rows, [&](const Tile& tile) {
      __builtin_memset(cells, 0, tile.keys * kTileRows * sizeof(float));
      logits.compute(tile, cells);
      for (int key = 0; key < tile.keys; ++key) {
        Words differences = {};
        for (int lane = 0; lane < tile.width; lane += kLanes)
          differences |= Words(load(cells + key * kTileRows + lane)) ^ Words(splat(-kInfinity));
        kept[count] = static_cast<Id>(key_position(block, tile.key + key));
        count += any(differences != 0);
      }
    });
  });
  return count;
}

}  // namespace sizegen::attention::SIZEGEN_ISA
