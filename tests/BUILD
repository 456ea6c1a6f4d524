# One test for each pytest file. Plain `pytest` runs the same files.
[py_test(
    name = test.removesuffix(".py"),
    size = "medium",
    timeout = "long",
    srcs = ["run_pytest.py"],
    args = ["tests/" + test],
    data = glob(
        [
            "**/*.c",
            "**/*.py",
            "fixtures/**",
        ],
    ) + [
        "//:docs",
        "//:pyproject.toml",
    ],
    env_inherit = ["MXREC_TEST_DATA"],
    main = "run_pytest.py",
    deps = ["//:package"],
) for test in glob(["**/*_test.py"])]
