// Follows views for the proof of trimming, by their strides alone.
#pragma once

#include "split/trimming_tensor.h"

namespace vramgov::trimming {

// A tensor's place in its storage, in each of the traces.
struct Strided {
  Shape shape;
  Shape strides;
  Extent offset;
  Number number = Number::kFloating;
  int element_bytes = 0;
};

class AbstractStorage {
 public:
  // One that the function did not make. It may hold anything, but is the same at every width.
  explicit AbstractStorage(const Dimensions& dimensions) : dimensions_(&dimensions) {}
  // One that `contents` fills, laid out as `layout`.
  AbstractStorage(const Dimensions& dimensions, const Strided& layout, AbstractTensor contents);

  AbstractTensor read(const Strided& view) const;
  // Returns false if a storage from outside the function would come to depend on the width.
  bool write(const Strided& view, const AbstractTensor& values);
  // Names the call that has just made elements depend on the width.
  void blame(int call);

 private:
  // The part of one of the contents' coordinates that a view takes.
  struct Selection {
    int dim = -1;  // of the view; -1 if it takes one index
    Extent inner;
    Extent start;
    Extent count;
  };

  Extent stride_of(const Coordinate& coordinate) const;
  Selection select(const Strided& view, const Coordinate& coordinate) const;
  void require_same_features(const Strided& view) const;
  AbstractTensor read_exactly(const Strided& view) const;
  void write_part(const Strided& view, const AbstractTensor& values);

  const Dimensions* dimensions_;
  std::optional<Strided> layout_;
  AbstractTensor contents_;
};

}  // namespace vramgov::trimming
