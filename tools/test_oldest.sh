#!/usr/bin/env bash
# Builds the ops for TensorFlow 2.16, the oldest supported, and runs the core suites and those of
# tensorflow-io there. Start it with `make test-oldest`.
set -euo pipefail
# Or each process would compile all of TensorFlow's Python anew.
unset PYTHONDONTWRITEBYTECODE
old=$1

trap '.venv/bin/python configure.py' EXIT
$old/bin/python configure.py
.venv/bin/bazel build //:ops
install -m 755 bazel-bin/mxrec/_ops_tf2.16.so mxrec/

seaweed=$(.venv/bin/python tools/conda_forge.py seaweedfs 4.18)
pytest=("$old/bin/pytest" -q --tb=short -p no:cacheprovider)
PATH="$seaweed/bin:$PATH" "${pytest[@]}" tests/formats_test.py \
  tests/{saving/tensorflow_io,bags/matrix_bag,bags/wiring,training/stepping,layers/session}_test.py &
# Keras alone tells these three forms from the others, and `make test` copies them.
"${pytest[@]}" -k 'not (copies_test and (shared or nested or untrainable))' \
  tests/{layers/embedding,layers/weight_files,layers/copies,training/tape}_test.py
wait $!
