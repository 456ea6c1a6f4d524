# `make cuda` is `make build` with the GPU kernels. They stay in until configure.py runs without
# --cuda. ARGS goes to configure.py.
.PHONY: cuda

cuda: $(BAZEL)
	$(BIN)/python configure.py --cuda $(ARGS)
	$(MAKE) build
