"""The compiled CPU back end: fused kernels as explicit vector code, through LLVM."""
