#pragma once

#include <ncclpp/detail/bootstrap/grow_attempt.hpp>
#include <ncclpp/mesh.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

// The axes are made before the old ranks vote, so a joiner that spoils them fails nothing.
NCCLPP_INLINE team_states grow_mesh(const shared_state& world, mesh_layout& layout,
                                    call_site where) {
  const auto split_axes = [&](const shared_state& grown) {
    return split_mesh(grown, layout, {"grow", where});
  };
  return grow_attempt{world, where}.run(grow_attempt::extension{split_axes});
}

}  // namespace detail
NCCLPP_END_NAMESPACE
