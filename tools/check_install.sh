#!/usr/bin/env bash
# Installs mxrec into clean environments, and trains with each from outside the checkout. The
# arguments choose among `wheel`, `source` and `git`; the last two compile without Bazel.
set -euo pipefail
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[ $# -gt 0 ] || set -- wheel source git
for way in "$@"; do
  case $way in
    wheel) what=$(ls "$checkout"/dist/*.whl) ;;
    source) what=$checkout ;;
    git) what=git+file://$checkout ;;
    *) echo "Choose among wheel, source and git, not '$way'." >&2; exit 2 ;;
  esac
  "${PYTHON:-python3}" -m venv "$work/$way"
  (cd "$work" && "$way/bin/pip" install --quiet --no-compile "$what" && "$way/bin/mxrec" demo --epochs 1)
  rm -rf "${work:?}/$way"
  echo "The $way install works."
done
