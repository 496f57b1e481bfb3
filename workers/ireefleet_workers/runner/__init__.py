"""The child that opens devices and runs compiled modules.

It needs only the standard library, numpy and IREE's runtime, so that it can run in another
toolchain's environment and on a bare GPU host. It exchanges raw tensors and compares nothing.
"""
