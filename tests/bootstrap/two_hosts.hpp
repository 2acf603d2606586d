#pragma once

/// \file
/// Two "hosts" on this machine: network namespaces with a name and addresses each, and one cable.

#include <sys/stat.h>

#include <catch2/catch_test_macros.hpp>
#include <deque>
#include <stdexcept>
#include <string>
#include <support/process.hpp>
#include <vector>

namespace support {

/// Hosts 0 and 1. They reach each other and nothing else. Each lives in a process that dies with
/// this object, so nothing is left to clean up. Skips the case if they cannot be made.
class two_hosts {
 public:
  using command = std::vector<std::string>;

  two_hosts() {
    for (const char* program : {"unshare", "nsenter", "ip", "ss", "hostname"}) {
      if (!has_program(program)) SKIP("two hosts need the program " << program);
    }
    for (const int host : {0, 1}) {
      // As on Debian, a host's own name resolves to loopback.
      const std::string names = folder_.path() + "/hosts" + std::to_string(host);
      write_file(names, "127.0.0.1 localhost\n127.0.1.1 " + name(host) + '\n' + ipv4(1 - host) +
                            ' ' + name(1 - host) + '\n');
      const std::string script =
          R"(hostname "$0" && mount --bind "$1" /etc/hosts && echo ready && exec sleep 600)";
      holders_.emplace_back(
          command{"unshare", "--net", "--uts", "--mount", "sh", "-c", script, name(host), names},
          environment{}, std::chrono::minutes{10});
      if (!holders_.back().wait_for_output("ready")) {
        SKIP("this user cannot make network namespaces: " << holders_.back().output());
      }
    }
    const outcome cable = run(on(0, {"ip", "link", "add", "eth0", "type", "veth", "peer", "name",
                                     "eth0", "netns", holder(1)}));
    if (!cable.ok()) SKIP("this kernel has no veth: " << cable.output);
    for (const int host : {0, 1}) {
      shell(host, "ip link set lo up && ip link set eth0 up && ip address add " + ipv4(host) +
                      "/24 dev eth0");
      has_ipv6_ =
          run(on(host, {"ip", "address", "add", ipv6(host) + "/64", "dev", "eth0", "nodad"})).ok();
    }
  }

  static std::string name(int host) { return "host" + std::to_string(host); }
  static std::string ipv4(int host) { return "192.0.2." + std::to_string(host + 1); }
  static std::string ipv6(int host) { return "2001:db8::" + std::to_string(host + 1); }
  bool has_ipv6() const { return has_ipv6_; }

  /// `rest`, run on `host` in the same process. Without `rest`, a `launch_options::rank_prefix`.
  command on(int host, const command& rest = {}) const {
    command line{"nsenter", "--net", "--uts", "--mount", "--wd", "--target", holder(host)};
    line.insert(line.end(), rest.begin(), rest.end());
    return line;
  }

  /// A stand-in for ssh, for launchers: `PATH [OPTION...] HOST COMMAND...`.
  std::string remote_shell() const {
    std::string script = "#!/bin/sh\nwhile [ \"${1#-}\" != \"$1\" ]; do shift; done\ncase $1 in\n";
    for (const int host : {0, 1}) {
      script += name(host) + '|' + ipv4(host) + ") shift; exec";
      for (const std::string& word : on(host)) script += ' ' + word;
      script += " sh -c \"$*\";;\n";
    }
    std::string path = folder_.path() + "/remote-shell";
    write_file(path, script + "esac\nexit 255\n");
    ::chmod(path.c_str(), 0700);
    return path;
  }

  /// Loses every packet between the two without a word, as a failed switch does.
  void partition() const {
    for (const int host : {0, 1}) {
      shell(host, "ip neighbour replace " + ipv4(1 - host) +
                      " lladdr 02:00:00:00:00:00 nud permanent dev eth0");
    }
  }

  void heal() const {
    for (const int host : {0, 1}) shell(host, "ip neighbour del " + ipv4(1 - host) + " dev eth0");
  }

 private:
  std::string holder(int host) const {
    return std::to_string(holders_.at(static_cast<std::size_t>(host)).pid());
  }

  void shell(int host, const std::string& script) const {
    const outcome result = run(on(host, {"sh", "-c", script}));
    if (!result.ok()) throw std::runtime_error(script + ": " + result.report());
  }

  scratch_folder folder_;
  std::deque<process> holders_;
  bool has_ipv6_ = false;
};

}  // namespace support
