#pragma once

/// \file
/// Decides which process has which place in a mesh. Every rank computes the same from the same.

#include <ncclpp/errors.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A *position* counts through the places of a mesh, with the last axis fastest. A *slice* is the
/// places that share a coordinate on the `rest` axis, and an *offset* counts through one slice.
struct mesh_place {
  int slice = -1;  ///< Negative for none.
  int offset = -1;
};

struct slice_geometry {
  int outer = 1;  ///< The product of the sizes before the `rest` axis.
  int inner = 1;  ///< The product of those after it.
  bool has_rest = false;

  [[nodiscard]] int slice_size() const noexcept { return outer * inner; }

  /// How many slices that many processes can fill.
  [[nodiscard]] int slices_for(int processes) const noexcept {
    const int whole = processes / slice_size();
    return has_rest || whole == 0 ? whole : 1;
  }

  [[nodiscard]] int position_of(mesh_place place, int slices) const noexcept {
    return (place.offset / inner * slices + place.slice) * inner + place.offset % inner;
  }

  [[nodiscard]] mesh_place place_of(int position, int slices) const noexcept {
    return {position / inner % slices, position / inner / slices * inner + position % inner};
  }
};

/// Takes each process's place before, by rank, and gives its place now. The slices that have the
/// fewest holes are kept, in their order. A hole goes to a process that had the same offset, and so
/// holds the same part of a model, or else to the first that has no place.
NCCLPP_COLD inline std::vector<mesh_place> place_ranks(std::vector<mesh_place> places,
                                                       const slice_geometry& geometry) {
  const auto at = [](auto& list, int index) -> auto& {
    return list[static_cast<std::size_t>(index)];
  };
  const int size = geometry.slice_size();
  const int slices = geometry.slices_for(static_cast<int>(places.size()));

  std::vector<int> members;  // By old slice.
  for (const mesh_place& each : places) {
    while (each.slice >= static_cast<int>(members.size())) members.push_back(0);
    if (each.slice >= 0 && at(members, each.slice) < size) ++at(members, each.slice);
  }
  std::vector<int> renumbered(members.size(), -1);
  int kept = 0;
  for (int count = size; count > 0 && kept < slices; --count) {
    for (std::size_t old = 0; old < members.size() && kept < slices; ++old) {
      if (members[old] == count) renumbered[old] = kept++;
    }
  }
  kept = 0;
  for (int& slice : renumbered) slice = slice >= 0 ? kept++ : -1;

  // After a recovery that only some ranks finished, two of them can claim one place.
  std::vector<int> taken(static_cast<std::size_t>(slices * size), 0);
  for (mesh_place& each : places) {
    if (each.slice >= 0) each.slice = at(renumbered, each.slice);
    if (each.slice >= 0 && at(taken, each.slice * size + each.offset)++ != 0) each.slice = -1;
  }
  for (mesh_place& each : places) {
    for (int slice = 0; each.slice < 0 && each.offset >= 0 && slice < slices; ++slice) {
      if (at(taken, slice * size + each.offset)++ == 0) each.slice = slice;
    }
  }
  int hole = 0;
  for (mesh_place& each : places) {
    if (each.slice >= 0) continue;
    while (hole < slices * size && at(taken, hole) != 0) ++hole;
    if (hole == slices * size) continue;
    each = {hole / size, hole % size};
    ++hole;
  }
  return places;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
