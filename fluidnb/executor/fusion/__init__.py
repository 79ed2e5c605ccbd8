"""From a lowered program to fused kernels over strided buffers, for any compiling back end."""
