#pragma once

#include <ncclpp/detail/bootstrap/mesh_placement.hpp>
#include <ncclpp/detail/diagnosis/verdict_text.hpp>
#include <ncclpp/detail/net/wire.hpp>
#include <ncclpp/detail/runtime/exchange.hpp>
#include <ncclpp/mesh.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline constexpr std::size_t max_axis_name = 64;

/// Gives `{"dp": rest, "tp": 4}`, for the first few axes.
NCCLPP_COLD inline std::string axes_in_words(const std::vector<axis>& axes) {
  std::string out = "{";
  for (const axis& each : axes) {
    if (out.size() > 400) return out += ", ...}";
    out += text(out.size() > 1 ? ", \"" : "\"", printable(each.name, max_axis_name),
                "\": ", each.size == rest ? "rest" : text(each.size));
  }
  return out += '}';
}

/// Throws unless the axes make sense. In a new mesh they must also take exactly `ranks` ranks.
NCCLPP_COLD inline slice_geometry check_axes(const std::vector<axis>& axes, int ranks, bool is_new,
                                             const error_context& context) {
  slice_geometry geometry;
  index_map names;
  for (const axis& each : axes) {
    const std::string name = printable(each.name, max_axis_name);
    if (name.empty() || name != each.name) {
      refuse(context, "the axis name \"", name, "\" must have 1 to ", max_axis_name,
             " bytes, and no control character");
    }
    if (names[hash_of(name)]++ != 0) refuse(context, "the axis name \"", name, "\" is repeated");
    if (each.size == rest) {
      if (std::exchange(geometry.has_rest, true)) {
        refuse<size_error>(context, "only one axis may have the size ncclpp::rest, and \"", name,
                           "\" is a second");
      }
      geometry.outer = std::exchange(geometry.inner, 1);
    } else if (each.size < 1) {
      refuse<size_error>(context, "the size of the axis \"", name, "\" is ", each.size,
                         ", and must be positive or ncclpp::rest");
    } else if (each.size > max_ranks / geometry.slice_size()) {
      refuse<size_error>(context, "the axes ", axes_in_words(axes), " do not fit the job's ", ranks,
                         " ranks: they take more than ", max_ranks);
    } else {
      geometry.inner *= static_cast<int>(each.size);
    }
  }
  const int size = geometry.slice_size();
  if (is_new && geometry.slices_for(ranks) * size != ranks) {
    refuse<size_error>(context, "the axes ", axes_in_words(axes), " do not fit the job's ", ranks,
                       " ranks: they take ", geometry.has_rest ? "a multiple of " : "", size);
  }
  return geometry;
}

/// What a rank tells the others when a mesh is made.
struct mesh_entry {
  std::uint64_t shape = 0;  ///< A hash of its axes.
  int position = 0;
  int places = 0;
};

/// Comes before an error that all ranks throw. Unwinding aborts the world, which must not keep a
/// slower rank from finding that error for itself.
inline void let_all_catch_up(const shared_state& world, call_site where) {
  try {
    calls_on(world).barrier({}, where);
    calls_on(world).wait(where);
  } catch (const comm_error&) {
    // Another rank has passed the barrier, and unwinds.
  }
}

/// The suspects differ from the running mesh or, in a new one, from most ranks.
[[noreturn]] NCCLPP_COLD inline void refuse_different_axes(const shared_state& state,
                                                           const std::vector<axis>& axes,
                                                           const lean_vector<mesh_entry>& entries,
                                                           const error_context& context) {
  owned_comm& world = as_owned(*state);
  index_map votes;
  std::size_t usual = 0;
  for (std::size_t rank = 0; rank < entries.size(); ++rank) {
    votes[entries[rank].shape] +=
        entries[rank].position == mesh_layout::newcomer ? 1 : entries.size();
    if (votes[entries[rank].shape] > votes[entries[usual].shape]) usual = rank;
  }
  fault made{fault_kind::mismatch, {}, context};
  index_map world_suspects;
  const std::vector<int> members = world.channel->members(milliseconds{1000});
  for (std::size_t rank = 0; rank < entries.size(); ++rank) {
    if (entries[rank].shape == entries[usual].shape) continue;
    made.suspects.push_back(static_cast<int>(rank));
    if (!members.empty()) ++world_suspects[static_cast<std::uint64_t>(members[rank])];
  }
  made.world_suspects = ranks_in(world_suspects);

  constexpr std::size_t length = 512;
  std::string own = axes_in_words(axes);
  own.resize(length, ' ');
  const std::string all = gather_bytes(state, own, context);
  const auto axes_of = [&](std::size_t rank) {
    return trimmed(std::string_view{all}.substr(rank * length, length));
  };
  made.message = text(heading(context), "the ranks pass different shapes. Rank ", made.suspects[0],
                      " has the axes ", axes_of(static_cast<std::size_t>(made.suspects[0])),
                      ", and rank ", usual, " has ", axes_of(usual), '.');
  let_all_catch_up(state, context.where);
  // Only the suspects fail the world, so that the verdict names them.
  if (entries[static_cast<std::size_t>(world.rank)].shape != entries[usual].shape) world.fail(made);
  poll_until([&] { return world.failed(); }, milliseconds{1000});
  throw_fault(made);
}

/// Agrees with the other ranks on the shape and on every rank's place. Returns the sizes.
NCCLPP_COLD inline std::vector<int> agree_on_layout(const shared_state& world, mesh_layout& layout,
                                                    const error_context& context) {
  mesh_entry own{0, layout.position, layout.places};
  for (const axis& each : layout.axes) {
    own.shape = mix(mix(own.shape, hash_of(each.name)), static_cast<std::uint64_t>(each.size));
  }
  const lean_vector<mesh_entry> entries = gather_values(world, own, context);
  bool is_new = true;
  for (const mesh_entry& each : entries) {
    if (each.shape != own.shape) refuse_different_axes(world, layout.axes, entries, context);
    is_new = is_new && each.position == mesh_layout::newcomer;
  }
  slice_geometry geometry;
  try {
    geometry = check_axes(layout.axes, world->size, is_new, context);
  } catch (const usage_error&) {
    let_all_catch_up(world, context.where);
    throw;
  }

  const int slices = geometry.slices_for(world->size);
  std::vector<mesh_place> places(entries.size());
  for (std::size_t rank = 0; rank < entries.size(); ++rank) {
    const mesh_entry& each = entries[rank];
    if (each.position >= 0)
      places[rank] = geometry.place_of(each.position, each.places / geometry.slice_size());
  }
  const mesh_place place =
      place_ranks(std::move(places), geometry)[static_cast<std::size_t>(world->rank)];
  layout.places = slices * geometry.slice_size();
  layout.position = is_new            ? world->rank
                    : place.slice < 0 ? mesh_layout::spare
                                      : geometry.position_of(place, slices);

  std::vector<int> sizes;
  for (const axis& each : layout.axes)
    sizes.push_back(each.size == rest ? slices : static_cast<int>(each.size));
  return sizes;
}

NCCLPP_INLINE team_states split_mesh(const shared_state& state, mesh_layout& layout,
                                     const error_context& call) {
  const owned_comm& world = as_owned(owned(state, call.operation, call.where));
  const error_context context = world.context(call.operation, call.where);
  if (!world.channel) {
    refuse(context,
           "a mesh needs a communicator from connect() or a team, whose ranks can tell each other "
           "of a failure");
  }
  if (world.family.mesh_axis) refuse(context, "the communicator is an axis of another mesh");
  const std::vector<int> sizes = agree_on_layout(state, layout, context);

  team_states axes;
  axes.reserve(sizes.size());
  try {
    int stride = layout.places;
    for (std::size_t i = 0; i < sizes.size() && layout.places != 0; ++i) {
      stride /= sizes[i];
      if (layout.position == mesh_layout::spare) {
        (void)split(state, no_color, 0, nullptr, context.where);
        continue;
      }
      const int coordinate = layout.position / stride % sizes[i];
      axes.push_back(split(state, layout.position - coordinate * stride, coordinate, nullptr,
                           context.where, layout.axes[i].name));
    }
  } catch (...) {
    const auto made = [&](std::size_t i) -> const shared_state& { return axes[i]; };
    destroy_team(axes.size(), made, /*unwinding=*/true);
    throw;
  }
  return axes;
}

NCCLPP_INLINE void refuse_axis(const mesh_layout& layout, std::string_view name) {
  const error_context context{"mesh[]"};
  if (layout.position == mesh_layout::newcomer)
    refuse(context, "the mesh is empty: moved from or never made");
  for (const axis& each : layout.axes) {
    if (each.name != name) continue;
    refuse(context, "this process is a spare, and so in no axis \"", name,
           "\": too few ranks are left to fill ",
           layout.places == 0 ? "the mesh " : "another slice of ", axes_in_words(layout.axes),
           ". It can close the mesh, or wait in ncclpp::grow until it is needed");
  }
  refuse(context, "there is no axis \"", printable(name, max_axis_name), "\" in ",
         axes_in_words(layout.axes));
}

NCCLPP_INLINE void require_whole_mesh(const team_states& mesh, const error_context& context) {
  for (const shared_state& each : mesh) {
    if (!each || each->closed())
      refuse(context, "the mesh, or one of its communicators, was moved from or closed");
  }
}

NCCLPP_INLINE void change_mesh_suspension(const team_states& mesh, const mesh_layout& layout,
                                          call_kind kind, call_site where) {
  const suspension_change of_world{mesh.front(), kind, where};
  // All work ends first, so that a stuck call is reported as itself, and not as the suspend.
  wait_team(mesh, std::nullopt, where);
  // Spares may be waiting in `grow`, where they cannot join a collective of the world.
  const bool has_spares = layout.places != mesh.front()->size;
  bool changed = false;
  for (std::size_t i = has_spares ? 1 : 0; i < mesh.size(); ++i) {
    const suspension_change each{mesh[i], kind, where};
    if (!each.is_needed()) continue;
    each.run();
    changed = true;
  }
  if (!changed && layout.position != mesh_layout::spare) of_world.refuse_repeat("mesh");
}

NCCLPP_INLINE bool meet_spares(const shared_state& state, const mesh_layout& layout,
                               call_site where) {
  const owned_comm& world = as_owned(*state);
  if (layout.places == 0 || layout.places == world.size) return true;
  refuse_inside_group(world.context("grow", where));
  if (layout.position == mesh_layout::spare && !world.channel->await_next_collective())
    return false;
  calls_on(state).barrier({}, where);
  world.channel->publish_calls();
  return true;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
