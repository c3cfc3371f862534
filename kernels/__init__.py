"""Private Triton kernels for attention. `sizegen._attention.triton` prepares and launches them.

Each program owns an outer tile of tokens and loops over inner tiles of the other side. The forward and the
query-gradient kernels own queries. The key-gradient kernel owns keys, and sees every tile transposed. Programs
never add to the same memory, so results repeat bit for bit; `backward` describes the one, optional, exception.
"""
