// Copies of two-dimensional parts of boxes, within this process.

#ifndef RESHARD_RUNTIME_CPU_TILE_H
#define RESHARD_RUNTIME_CPU_TILE_H

#include "runtime/core/Copy.h"
#include "runtime/plan/Box.h"

namespace reshard {

/// Rows of elements. Strides are bytes.
struct Plane {
  std::byte *data = nullptr;
  int64_t rowStride = 0;
  int64_t colStride = 0;
  DType dtype = DType::U8;

  std::byte *at(int64_t row, int64_t col) const {
    return data + row * rowStride + col * colStride;
  }
  Plane from(int64_t row, int64_t col) const {
    return {at(row, col), rowStride, colStride, dtype};
  }
  Plane transposed() const { return {data, colStride, rowStride, dtype}; }
  bool hasDenseRows() const { return colStride == byteWidth(dtype); }
};

/// The part of a copy that one thread does in one go.
struct Tile {
  int64_t index = 0;
  Range rows;
  Range cols;
};

/// How a copy divides into tiles.
class Tiling {
public:
  explicit Tiling(const Copy &copy);

  int64_t size() const { return copy.shape[0] * down * across; }
  Tile operator[](int64_t number) const;

private:
  const Copy &copy;
  int64_t width;
  int64_t height;
  int64_t across;
  int64_t down;
};

Plane planeOf(const Operand &operand, DType dtype, std::byte *const *bases,
              const Tile &tile);

/// See ConvertRow for `streaming`.
void convertPlane(const Plane &target, const Plane &source, int64_t rows,
                  int64_t cols, bool streaming);

/// Does any copy whose source is in this process. `transform` may be null.
void runTile(const Copy &copy, const Transform *transform,
             std::byte *const *bases, const Tile &tile, bool streaming);

} // namespace reshard

#endif // RESHARD_RUNTIME_CPU_TILE_H
