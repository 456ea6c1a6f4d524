# One test, which spreads its files over the cores, since importing TensorFlow takes as long as many
# a file's tests. Plain `pytest` runs the same files.
py_test(
    name = "python_test",
    size = "medium",
    timeout = "eternal",
    srcs = ["run_pytest.py"],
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
    tags = ["exclusive"],
    deps = ["//:package"],
)
