#pragma once

/// \file
/// How with_config works. Its calls are checked and stored as in any group, so that other calls pay
/// nothing for it. Afterwards each gets another launch function, and a part for each setting, which
/// the ranks compare.

#include <ncclpp/collectives/call_config.hpp>
#include <ncclpp/detail/call/bucket_launch.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

namespace since {
inline constexpr int call_config = 23200;
}  // namespace since

/// NCCL 2.32's ncclCollConfig_t, which older headers lack. Later releases only add to its end.
struct nccl_call_config {
  explicit nccl_call_config(const call_config& given) noexcept
      : min_ctas(given.min_ctas.value_or(NCCL_CONFIG_UNDEF_INT)),
        max_ctas(given.max_ctas.value_or(NCCL_CONFIG_UNDEF_INT)),
        nvls_ctas(given.nvls_ctas.value_or(NCCL_CONFIG_UNDEF_INT)),
        cga_cluster_size(given.cga_cluster_size.value_or(NCCL_CONFIG_UNDEF_INT)),
        algorithms(given.algorithms.empty() ? nullptr : given.algorithms.c_str()),
        force_algorithms(given.force_algorithms ? 1 : 0),
        cta_policy(given.cta_policy.value_or(NCCL_CONFIG_UNDEF_INT)),
        profiler_tag(given.profiler_tag) {}

  std::size_t size = sizeof(nccl_call_config);
  unsigned magic = 0xcafebeef;
  unsigned version = since::call_config;
  void* extensions = nullptr;
  int min_ctas;
  int max_ctas;
  int nvls_ctas;
  int cga_cluster_size;
  const char* algorithms;
  int force_algorithms;
  int cta_policy;
  std::uint64_t profiler_tag;
  cudaEvent_t launch_event = nullptr;
};

/// The configurations in a thread's group. Each is a copy, because an enclosing group may end long
/// after with_config has returned. Those of earlier groups stay until they are overwritten.
class group_configs {
 public:
  /// `config` is that of the configured calls whose pending_call::order is above `before`.
  void add(std::uint32_t before, const call_config& config) {
    while (used_ != 0 && entries_[used_ - 1].before >= before) --used_;
    if (used_ == entries_.size()) entries_.emplace_back();
    entries_[used_].before = before;
    entries_[used_].config = config;
    ++used_;
  }

  [[nodiscard]] const call_config& of(const pending_call& call) const noexcept {
    std::size_t index = used_ - 1;
    while (entries_[index].before >= call.order) --index;
    return entries_[index].config;
  }

  lean_vector<pending_call> scratch;  ///< For configure_calls.

 private:
  struct entry {
    std::uint32_t before = 0;
    call_config config;
  };

  lean_vector<entry> entries_;
  std::size_t used_ = 0;
};

/// NCCL ignores most values that are out of range.
inline void check_config(const call_config& config, const error_context& context) {
  const auto check_range = [&](const char* field, std::optional<int> value, int least,
                               std::optional<int> most = {}) {
    if (value && *value < least) refuse(context, field, " is ", *value, ", below ", least);
    if (value && most && *value > *most) {
      refuse(context, field, " is ", *value, ", above ", *most);
    }
  };
  check_range("max_ctas", config.max_ctas, 1);
  check_range("min_ctas", config.min_ctas, 1, config.max_ctas);
  check_range("nvls_ctas", config.nvls_ctas, 1);
  check_range("cga_cluster_size", config.cga_cluster_size, 0, 8);
  check_range("cta_policy", config.cta_policy, 0, 3);
}

/// Makes the one C call that `c` stands for.
inline ncclResult_t launch_one_configured(comm_state& comm, const pending_call& c) {
  const nccl_call_config config{open_group::current()->configs->of(c)};
  const auto call = [&](auto function, const void* in, void* out, auto... arguments) {
    return call_if_present(function, in, out, c.count, c.nccl_type, arguments..., comm.handle,
                           c.stream_handle, &config);
  };
  const api_table& api = comm.api;
  const bool is_root = c.peer == comm.rank;
  switch (c.kind) {
    case call_kind::all_reduce: return call(api.ncclAllReduceConfig, c.in, c.out, c.nccl_op);
    case call_kind::reduce: return call(api.ncclReduceConfig, c.in, c.out, c.nccl_op, c.peer);
    case call_kind::broadcast: return call(api.ncclBroadcastConfig, c.in, c.out, c.peer);
    case call_kind::all_gather: return call(api.ncclAllGatherConfig, c.in, c.out);
    case call_kind::reduce_scatter:
      return call(api.ncclReduceScatterConfig, c.in, c.out, c.nccl_op);
    case call_kind::all_to_all: return call(api.ncclAlltoAllConfig, c.in, c.out);
    // As in launch_gather and launch_scatter, the buffer that a rank does not use must be valid.
    case call_kind::gather:
      return call(api.ncclGatherConfig, c.in, is_root ? c.out : const_cast<void*>(c.in), c.peer);
    case call_kind::scatter:
      return call(api.ncclScatterConfig, is_root ? c.in : c.out, c.out, c.peer);
    default: return ncclInvalidUsage;
  }
}

inline ncclResult_t launch_configured(comm_state& comm, const pending_call& c) {
  if (tensor_list::of(c.memory) != nullptr) return launch_bucket(comm, c, launch_one_configured);
  if (c.kind != call_kind::barrier) return launch_one_configured(comm, c);
  pending_call one_byte = c;
  one_byte.kind = call_kind::all_reduce;
  one_byte.count = 1;
  one_byte.nccl_op = ncclMax;
  return launch_one_configured(comm, one_byte);
}

/// The function that makes the call's C call, which launch_with_helpers may wrap.
inline launch_function& innermost_launch(const comm_state& comm, pending_call& call) noexcept {
  return call.launch == comm.ops.launch_with_helpers ? call.plain_launch : call.launch;
}

inline void check_configurable(const comm_state& comm, pending_call& call) {
  const error_context context = comm.context(name_of(call.kind), call.where);
  if (comm.version < since::call_config) {
    require_nccl(since::call_config, comm.version, "with_config", context);
  }
  if (comm.api.ncclAllReduceConfig == nullptr) {
    refuse<unsupported_error>(context, "with_config needs an Api that has ncclAllReduceConfig");
  }
  if (is_transfer(call.kind) || call.kind == call_kind::all_to_all_v ||
      call.kind == call_kind::gather_v || call.kind == call_kind::scatter_v) {
    refuse(context,
           "NCCL takes no configuration for transfers between two ranks, or for a call that is "
           "made of them. Move it out of with_config");
  }
  // An empty collective keeps its launch function, so only its settings tell.
  if (innermost_launch(comm, call) == launch_configured || call.kind == call_kind::setting) {
    refuse(context, "the call is inside two with_config, and can have only one configuration");
  }
}

/// NCCL leaves undefined what two cluster sizes do in one group.
inline void check_cluster_size(group_calls& earlier, int size, call_site where) {
  for (const pending_call& call : earlier.stored()) {
    const call_setting setting = call_setting::unpack(call.count);
    if (call.kind != call_kind::setting || setting.field != config_field::cga_cluster_size ||
        setting.value == size) {
      continue;
    }
    refuse(earlier.comm->context("with_config", where), "cga_cluster_size is ", size, ", but ",
           setting.value, " for the call at ", call.where, " in the same group");
  }
}

/// Appends a part for each field that is set, in the order of config_field.
inline void store_settings(group_calls& calls, const pending_call& whole,
                           const call_config& config) {
  const auto store = [&](config_field field, std::optional<int> value) {
    if (!value) return;
    pending_call part = whole;
    part.reset(call_kind::setting, call_setting{field, *value}.packed(), datatype::uint8, -1,
               whole.where);
    part.part = true;
    part.launch = launch_nothing;
    part.memory = {};
    calls.append(whole.stream_handle) = part;
  };
  store(config_field::min_ctas, config.min_ctas);
  store(config_field::max_ctas, config.max_ctas);
  store(config_field::nvls_ctas, config.nvls_ctas);
  store(config_field::cga_cluster_size, config.cga_cluster_size);
  store(config_field::cta_policy, config.cta_policy);
  if (config.algorithms.empty()) return;
  store(config_field::algorithms, static_cast<int>(hash_of(config.algorithms) & 0x7fffffffU));
  if (!config.force_algorithms) store(config_field::force_algorithms, 0);
}

/// Gives `config` to the calls that `group` has stored since it had `before`.
template <class = void>  // Compiled only where it is used.
void configure_calls(open_group& group, std::uint32_t before, const call_config& config) {
  if (!group.configs) group.configs.reset(new group_configs);
  group.configs->add(before, config);
  lean_vector<pending_call>& taken = group.configs->scratch;
  for (group_calls* each = &group.first(); each != nullptr && each->comm;
       each = each->following.get()) {
    const call_range stored = each->stored();
    pending_call* first = stored.end();
    while (first != stored.begin() && first[-1].order > before) --first;
    taken.clear();
    taken.append(first, stored.end());
    if (taken.empty()) continue;
    each->roll_back(before);
    if (config.cga_cluster_size)
      check_cluster_size(*each, *config.cga_cluster_size, taken[0].where);
    for (pending_call& call : taken) {
      check_configurable(*each->comm, call);
      const bool moves_data = call.count != 0 && !is_uneven(call.kind) && is_collective(call.kind);
      if (moves_data || call.kind == call_kind::barrier) {
        innermost_launch(*each->comm, call) = launch_configured;
      }
      each->append(call.stream_handle) = call;
      if (!call.part) store_settings(*each, call, config);
    }
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
