# shellcheck shell=bash
# Shared by the packaging tests. CMakeLists.txt sets the upper-case variables.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

skip() {
  echo "SKIPPED: $*"
  exit 77
}

fail() {
  echo "FAILED: $*"
  exit 1
}

need() { command -v "$1" >/dev/null || skip "$1 is not installed"; }

# prints TEXT COMMAND...: the command succeeds, and its output holds TEXT.
prints() {
  local output
  output=$("${@:2}" 2>&1) || fail "${*:2} exited with $?: $output"
  [[ $output == *"$1"* ]] || fail "${*:2} did not print '$1' but: $output"
}

# refuses TEXT COMMAND...: the command fails, and its output holds TEXT, however it is wrapped.
refuses() {
  local output
  if output=$("${@:2}" 2>&1); then fail "${*:2} succeeded: $output"; fi
  [[ $(tr -s ' \n' ' ' <<<"$output") == *"$1"* ]] || fail "${*:2} did not print '$1' but: $output"
}
