#!/usr/bin/env bash
# A compiler launcher for the tutorial's project. It compiles the tutorial's own files, but takes
# the simulator and ncclpp::separate from the build under test, whose objects $OBJECTS lists.
set -euo pipefail
object='' dependencies=/dev/null previous=''
for argument; do
  case $previous in
    -o) object=$argument ;;
    -MF) dependencies=$argument ;;
  esac
  previous=$argument
done

IFS=: read -ra built <<<"$OBJECTS"
for each in "${built[@]}"; do
  each=${each//\/.\//\/}
  if [[ ${each##*CMakeFiles/} == "${object##*CMakeFiles/}" ]]; then
    echo "$object:" >"$dependencies"
    exec cp "$each" "$object"
  fi
done
exec "$@"
