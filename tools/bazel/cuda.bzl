"""Compiles CUDA with the nvcc that `configure.py --cuda` found."""

load(":config.bzl", "CUDA")

def cuda_library(name, src, hdrs, **kwargs):
    """A cc_library of one .cu file and the CUDA runtime. Without --cuda it declares nothing.

    TensorFlow exports the functions of another version of the runtime. Merging ours, whose symbols
    are hidden, into the object keeps any later link from choosing those.

    Args:
      name: The library's name.
      src: The .cu file.
      hdrs: Every header of this project that it includes.
      **kwargs: For cc_library.
    """
    if not CUDA:
        return
    native.genrule(
        name = name + "_object",
        srcs = [src] + hdrs,
        outs = [name + ".pic.o"],
        cmd = " && ".join([
            "{} -I. -c $(location {}) -o $@.alone".format(CUDA["compile"], src),
            "ld -r $@.alone {} -lcudart_static -o $@".format(CUDA["libraries"]),
            "rm $@.alone",
        ]),
        message = "Compiling with nvcc",
    )
    native.cc_library(
        name = name,
        srcs = [name + ".pic.o"],
        linkopts = ["-ldl", "-lrt", "-pthread"],
        linkstatic = True,
        **kwargs
    )
