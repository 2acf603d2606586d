// Jobs under a real Slurm, whose two nodes are network namespaces.

#include "jobs.hpp"

namespace {

using jobs::command;

class slurm_cluster {
 public:
  slurm_cluster() {
    for (const char* program :
         {"slurmctld", "slurmd", "srun", "sbatch", "sinfo", "squeue", "scancel"}) {
      if (!support::has_program(program)) SKIP("no " << program << " is installed");
    }
    // Nothing outside the namespaces can reach these daemons, so they need no authentication.
    support::write_file(folder_.path() + "/slurm.conf",
                        fmt::format(R"(
ClusterName=test
SlurmctldHost=host0({1})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={0}/state
SlurmctldPidFile={0}/slurmctld.pid
SlurmdSpoolDir={0}/spool-%n
SlurmdPidFile={0}/slurmd-%n.pid
NodeName=host0 NodeAddr={1} CPUs=4
NodeName=host1 NodeAddr={2} CPUs=4
PartitionName=all Nodes=ALL Default=YES
)",
                                    folder_.path(), hosts_.ipv4(0), hosts_.ipv4(1)));

    const std::chrono::minutes limit{5};
    daemons_.emplace_back(hosts_.on(0, {"slurmctld", "-D"}), variables(), limit);
    daemons_.front().wait_for_output("Running as primary controller");
    for (const int host : {0, 1})
      daemons_.emplace_back(hosts_.on(host, {"slurmd", "-D"}), variables(), limit);
    const bool ready = support::eventually([&] {
      return support::run(hosts_.on(0, {"sinfo", "-h", "-o", "%D %T"}), variables())
          .printed("2 idle\n");
    });
    INFO(daemons_[0].output() << daemons_[1].output());
    REQUIRE(ready);
  }

  slurm_cluster(const slurm_cluster&) = delete;
  slurm_cluster& operator=(const slurm_cluster&) = delete;

  // A step's daemon has a session of its own, and stays until it has reported to the controller.
  ~slurm_cluster() {
    support::run(hosts_.on(0, {"scancel", "--user=root"}), variables());
    support::eventually([&] {
      return support::run(hosts_.on(0, {"squeue", "-h"}), variables()).output.empty();
    });
  }

  std::string run(const command& line) const {
    return jobs::finish(hosts_.on(0, line), variables());
  }

  std::string run_batch(const command& line) const {
    const std::string log = folder_.path() + "/batch.log";
    const std::string script = folder_.path() + "/batch.sh";
    support::write_file(script, "#!/bin/sh\n\"$@\"\necho finished\n");
    run(command{"sbatch", "--ntasks=4", "--output=" + log, script} + line);
    support::eventually(
        [&] { return support::read_file(log).find("finished") != std::string::npos; });
    return support::read_file(log);
  }

 private:
  support::environment variables() const {
    return jobs::clean({{"SLURM_CONF", folder_.path() + "/slurm.conf"}});
  }

  support::two_hosts hosts_;
  support::scratch_folder folder_;
  std::deque<support::process> daemons_;
};

}  // namespace

TEST_CASE("jobs connect under Slurm", "[slow]") {
  const slurm_cluster cluster;
  jobs::check_ranks(cluster.run(command{"srun", "-N1", "-n3"} + jobs::probe()), "Slurm", 3);
  jobs::check_ranks(cluster.run(command{"srun", "-N2", "-n4"} + jobs::probe()), "Slurm", 4);
  jobs::check_ranks(cluster.run(command{"srun", "-N2", "-n2", "--mpi=pmi2"} + jobs::probe()),
                    "Slurm", 2);
  jobs::check_ranks(cluster.run_batch(jobs::probe()), "none", 1);
}
