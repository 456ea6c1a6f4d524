#!/usr/bin/env bash
# Builds the ops for TensorFlow 2.16, the oldest supported, and runs the core suites and those of
# tensorflow-io there. Start it with `make test-oldest`.
set -euo pipefail
old=$1

trap '.venv/bin/python configure.py' EXIT
$old/bin/python configure.py
.venv/bin/bazel build //:ops
install -m 755 bazel-bin/mxrec/_ops_tf2.16.so mxrec/

seaweed=$(.venv/bin/python tools/conda_forge.py seaweedfs 4.18)
pytest=("$old/bin/pytest" -q --tb=short -p no:cacheprovider)
PATH="$seaweed/bin:$PATH" "${pytest[@]}" \
  tests/{saving/{tensorflow_io,s3},bags/matrix_bag,bags/id_types,training/stepping}_test.py &
# Keras alone tells the slow forms of a copy from the others.
"${pytest[@]}" -k 'not (slow and (the_copy_has or it_is_refused))' \
  tests/{formats,layers/{embedding,weight_files,copies,session},training/tape}_test.py
wait $!
