#pragma once

/// \file
/// Reads a job from the variables that its launcher set.

#include <ncclpp/detail/bootstrap/job_plan.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The first name in one of Slurm's compressed lists: "r[2-3]n[07,09-12],login" gives "r2n07".
NCCLPP_COLD inline std::optional<std::string> first_slurm_node(std::string_view list) {
  std::string name;
  while (!list.empty() && list.front() != ',') {
    if (list.front() != '[') {
      name += list.front();
      list.remove_prefix(1);
      continue;
    }
    const std::size_t close = list.find(']');
    const std::size_t digits = list.find_first_not_of("0123456789", 1);
    if (close == std::string_view::npos || digits == 1) return std::nullopt;
    name += list.substr(1, digits - 1);
    list.remove_prefix(close + 1);
  }
  const auto address = parse_address(name);
  if (!address || address->port != 0) return std::nullopt;
  return address->host;
}

/// Takes all values from one launcher. Throws a rendezvous_error that names the variable at fault.
class launcher_detector {
 public:
  explicit launcher_detector(const error_context& context) : context_{context} {}

  /// Launchers nest, as when srun starts torchrun, so the one that is usually innermost is tried
  /// first. A job script may export WORLD_SIZE for its own use, so that alone decides nothing.
  NCCLPP_COLD job_plan detect() const {
    if (is_set("TORCHELASTIC_RUN_ID") || is_set("TORCHELASTIC_USE_AGENT_STORE")) return torchrun();
    if (is_set("RANK") && is_set("WORLD_SIZE")) return by_hand();
    if (is_set("OMPI_COMM_WORLD_RANK") || is_set("OMPI_COMM_WORLD_SIZE")) return open_mpi();
    if (is_set("MPI_LOCALRANKID")) return hydra();  // Not PMI_RANK: srun --mpi=pmi2 sets that too.
    if (in_slurm_step()) return slurm();
    if (is_set("PMI_RANK") || is_set("PMI_SIZE")) return hydra();
    if (is_set("RANK") || is_set("WORLD_SIZE") || is_set("LOCAL_RANK")) return by_hand();
    return job_plan::named("none", {}, {});
  }

 private:
  job_plan torchrun() const {
    const placement place = read_place("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE");
    if (place.size == 1) return job_plan::named("torchrun", place, {});

    // The run id is "none" by default, but no two agents on a host share a MASTER_PORT. Each agent
    // counts only the restarts that it caused, so the count agrees within one host only.
    const host_and_port master = master_address();
    const bool one_agent = place.local_size == place.size;
    job_plan plan =
        job_plan::named("torchrun", place,
                        text("torchrun ", master.port, ' ', setting("TORCHELASTIC_RUN_ID"), ' ',
                             one_agent ? setting("TORCHELASTIC_RESTART_COUNT") : ""));
    // MASTER_PORT is not used, because PyTorch's own store listens on it.
    if (!apply_override(plan)) plan.meet_at({master.host}, "MASTER_ADDR");
    return plan;
  }

  job_plan by_hand() const {
    const placement place = read_place("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE");
    if (place.size == 1) return job_plan::named("environment", place, {});

    const bool overridden = is_set("NCCLPP_ADDR");
    host_and_port where = overridden ? address("NCCLPP_ADDR") : master_address();
    if (where.port == 0) where.port = port("MASTER_PORT");
    job_plan plan = job_plan::named("environment", place, text("port ", where.port));
    plan.meet_at(where, overridden ? "NCCLPP_ADDR" : "MASTER_ADDR and MASTER_PORT");
    return plan;
  }

  job_plan open_mpi() const {
    const placement place = read_place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                       "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE");
    // Before Open MPI 5 the namespace holds a 16-bit hash; the second variable is random.
    job_plan plan = job_plan::named("Open MPI", place,
                                    text("ompi ", setting("PMIX_NAMESPACE"), ' ',
                                         setting("OMPI_MCA_orte_precondition_transports")));
    if (!plan.one_host) require_address(plan, "mpirun -x NCCLPP_ADDR=HOST");
    return plan;
  }

  // Hydra gives a job no name. On one host, the id of its proxy process serves as one.
  job_plan hydra() const {
    const placement place =
        read_place("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS");
    if (place.size == 1 || place.local_size == place.size) {
      return job_plan::named("Hydra", place, text("hydra ", launcher_process("PMI_RANK")));
    }
    const char* const variable = is_set("NCCLPP_ADDR") ? "NCCLPP_ADDR" : "MASTER_ADDR";
    std::uint16_t number = is_set(variable) ? address(variable).port : std::uint16_t{0};
    if (number == 0 && is_set("MASTER_PORT")) number = port("MASTER_PORT");

    job_plan plan = job_plan::named("Hydra", place, text("hydra port ", number));
    require_address(plan, "mpirun -genv NCCLPP_ADDR HOST:PORT");
    if (number == 0 && !is_set("NCCLPP_JOB_ID")) {
      fail("Hydra gives a job no name, so two jobs could mix. Add a port to ", variable,
           ", or set NCCLPP_JOB_ID");
    }
    return plan;
  }

  // A batch script has SLURM_PROCID and no step id. The shell of salloc has a reserved step id.
  bool in_slurm_step() const {
    constexpr std::int64_t last_ordinary_step = 0xfffffff0;
    if (!is_set("SLURM_STEP_ID")) return false;
    const std::int64_t step = integer("SLURM_STEP_ID", -16, 0xffffffff);
    return step >= 0 && step <= last_ordinary_step;
  }

  job_plan slurm() const {
    const char* const tasks = is_set("SLURM_STEP_NUM_TASKS") || !is_set("SLURM_NTASKS")
                                  ? "SLURM_STEP_NUM_TASKS"
                                  : "SLURM_NTASKS";
    placement place = read_place("SLURM_PROCID", tasks, "SLURM_LOCALID", nullptr);
    if (place.size == 1 || integer("SLURM_STEP_NUM_NODES", 1, max_ranks) == 1) {
      place.local_size = place.size;
    }
    job_plan plan =
        job_plan::named("Slurm", place,
                        text("slurm ", required("SLURM_JOB_ID"), '.', setting("SLURM_STEP_ID"), ' ',
                             setting("SLURM_RESTART_COUNT")));
    if (plan.one_host || apply_override(plan)) return plan;

    const auto first = first_slurm_node(required("SLURM_STEP_NODELIST"));
    if (!first) malformed("SLURM_STEP_NODELIST", "a list of nodes");
    plan.meet_at({*first}, "SLURM_STEP_NODELIST");
    return plan;
  }

  NCCLPP_COLD placement read_place(const char* rank, const char* size, const char* local_rank,
                                   const char* local_size) const {
    const auto number = [&](const char* name, int low, int high) {
      return static_cast<int>(integer(name, low, high));
    };
    const auto agree = [&](bool consistent, const char* one, const char* other) {
      if (consistent) return;
      fail(one, " is ", setting(one), ", which contradicts ", other, '=', setting(other));
    };
    placement place;
    place.rank = number(rank, 0, max_ranks - 1);
    place.size = number(size, 1, max_ranks);
    agree(place.size > place.rank, rank, size);
    if (place.size > 1 || is_set(local_rank)) {
      place.local_rank = number(local_rank, 0, max_ranks - 1);
    }
    // By hand, LOCAL_RANK is also how people choose a GPU, so `size` does not bound it.
    if (local_size != nullptr && is_set(local_size)) {
      place.local_size = number(local_size, 1, max_ranks);
      agree(place.local_size <= place.size, local_size, size);
      agree(place.local_rank < place.local_size, local_rank, local_size);
    }
    return place;
  }

  NCCLPP_COLD host_and_port master_address() const {
    host_and_port master = address("MASTER_ADDR");
    if (master.port != 0 && !is_set("MASTER_PORT")) return master;
    const std::uint16_t given = port("MASTER_PORT");
    if (master.port != 0 && master.port != given) {
      fail("MASTER_ADDR names port ", master.port, ", which contradicts MASTER_PORT=", given);
    }
    return {master.host, given};
  }

  NCCLPP_COLD bool apply_override(job_plan& plan) const {
    if (!is_set("NCCLPP_ADDR")) return false;
    plan.meet_at(address("NCCLPP_ADDR"), "NCCLPP_ADDR");
    return true;
  }

  // MASTER_PORT is not used, because some other part of the program may listen on it.
  void require_address(job_plan& plan, std::string_view example) const {
    if (apply_override(plan)) return;
    if (!is_set("MASTER_ADDR")) {
      fail("the job spans several hosts and mpirun does not say where rank 0 is. Set NCCLPP_ADDR (",
           example, "), or use ncclpp/mpi.hpp");
    }
    plan.meet_at({address("MASTER_ADDR").host}, "MASTER_ADDR");
  }

  NCCLPP_COLD static bool is_set(const char* name) { return !setting(name).empty(); }

  NCCLPP_COLD std::string required(const char* name) const {
    if (!is_set(name)) fail(name, " is not set, though other variables of the job are");
    return setting(name);
  }

  NCCLPP_COLD std::int64_t integer(const char* name, std::int64_t low, std::int64_t high) const {
    const auto value = parse_integer(required(name), low, high);
    if (!value) malformed(name, text("a whole number from ", low, " to ", high));
    return *value;
  }

  std::uint16_t port(const char* name) const {
    return static_cast<std::uint16_t>(integer(name, 1, 65535));
  }

  NCCLPP_COLD host_and_port address(const char* name) const {
    const auto parsed = parse_address(required(name));
    if (!parsed) malformed(name, "a host name or an IP address, with an optional port");
    return *parsed;
  }

  [[noreturn]] void malformed(const char* name, std::string_view expected) const {
    fail(name, " is \"", setting(name), "\", which is not ", expected);
  }

  template <class... Pieces>
  [[noreturn]] void fail(const Pieces&... pieces) const {
    refuse<rendezvous_error>(context_, pieces...);
  }

  error_context context_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
