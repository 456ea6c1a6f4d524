# One test for each folder, since importing TensorFlow takes as long as many a file's tests. Plain
# `pytest` runs the same files.
FILES = glob(["**/*_test.py"])

[py_test(
    name = (folder or "package") + "_test",
    size = "medium",
    timeout = "eternal",
    srcs = ["run_pytest.py"],
    args = ["tests/" + file for file in FILES if file.rpartition("/")[0] == folder],
    data = glob(
        [
            "**/*.c",
            "**/*.py",
            "fixtures/**",
        ],
    ) + [
        "//:docs",
        "//:examples",
        "//:packaging",
    ],
    env_inherit = ["MXREC_TEST_DATA"],
    main = "run_pytest.py",
    deps = ["//:package"],
) for folder in {file.rpartition("/")[0]: None for file in FILES}]
