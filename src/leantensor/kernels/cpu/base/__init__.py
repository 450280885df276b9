"""What every CPU kernel stands on: vectors, memory access, compilation, a disk cache, threads.

There are three kinds of function:

- a `@kernel` is launched from Python and runs once for each task, on any thread;
- an `@inline` helper is compiled by Numba into the kernels that call it;
- a `@primitive` runs as plain Python while a kernel compiles, and emits LLVM instructions. It may
  branch on dtypes and on compile-time constants, but not on data.
"""
