#!/usr/bin/env bash
# A compiler launcher. Several routes deliver the same code under different paths, which ccache takes
# for different code. Each is preprocessed as it was delivered, and equal results share one object.
set -euo pipefail
object='' preprocess=() code_flags=() previous=''
for argument; do
  if [[ $previous == -o ]]; then
    object=$argument
  elif [[ $argument != -[co] ]]; then
    preprocess+=("$argument")
  fi
  if [[ $argument == -[fgmO]* ]]; then code_flags+=("$argument"); fi
  previous=$argument
done

key=$({ echo "${code_flags[*]}" && "${preprocess[@]}" -E -P; } | grep -v '^ *$' | sha256sum)
shared=$PACKAGES/objects/${key%% *}
mkdir -p "${shared%/*}"
exec 9>"$shared.lock"
flock 9
if [[ -f $shared ]]; then exec cp "$shared" "$object"; fi
"$@"
cp "$object" "$shared"
