# One test for each folder, since importing TensorFlow takes as long as many a file's tests. Plain
# `pytest` runs the same files.
FILES = glob(["**/*_test.py"])

# See gpu/devices.py.
EMULATED = "//cc/ops/gpu:libmxrec_emulated.so"

[py_test(
    name = (folder or "package") + "_test",
    size = "medium",
    timeout = "eternal",
    srcs = ["run_pytest.py"],
    args = ["tests/" + file for file in FILES if file.rpartition("/")[0] == folder] + ([
        "-p",
        "tests.gpu.devices",
    ] if folder == "gpu" else []),
    data = glob(
        [
            "**/*.c",
            "**/*.py",
            "fixtures/**",
        ],
    ) + [
        "//:docs",
        "//:pyproject.toml",
    ] + ([EMULATED] if folder == "gpu" else []),
    env = {"MXREC_EMULATED_GPU": "$(rootpath {})".format(EMULATED)} if folder == "gpu" else {},
    env_inherit = ["MXREC_TEST_DATA"],
    main = "run_pytest.py",
    deps = ["//:package"],
) for folder in {file.rpartition("/")[0]: None for file in FILES}]
