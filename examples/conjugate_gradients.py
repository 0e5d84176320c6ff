"""Solves A x = b by conjugate gradients. Each rank has some rows of A, and of each vector.

On GPUs:      torchrun --nproc-per-node=2 conjugate_gradients.py
Without any:  ncclink host torchrun --nproc-per-node=2 conjugate_gradients.py

CuPy cannot compute without a GPU, so there NumPy takes its place.
"""

import numpy

import ncclink

if ncclink.library_info().is_host:
    xp = numpy
else:
    import cupy as xp

UNKNOWNS, TOLERANCE = 13, 1e-10


def solve(comm, rows, b):
    """Returns this rank's part of x, and the number of steps."""
    sizes = comm.all_gather_object(len(b))  # the parts need not be equal

    def dot(u, v):
        return comm.all_reduce(float((u * v).sum()))

    x, residual, direction = xp.zeros_like(b), b, b
    squared, steps = dot(residual, residual), 0
    while squared > TOLERANCE**2:  # every rank has the same number, so all stop together
        product = (rows * comm.all_gather(direction, sizes=sizes)).sum(axis=1)
        length = squared / dot(direction, product)
        x, residual = x + direction * length, residual + product * -length
        squared, before = dot(residual, residual), squared
        direction, steps = residual + direction * (squared / before), steps + 1
    return x, steps


def main():
    with ncclink.init() as comm:
        random = numpy.random.default_rng(0)
        root, b = random.random((UNKNOWNS, UNKNOWNS)), random.random(UNKNOWNS)
        a = root @ root.T + UNKNOWNS * numpy.eye(UNKNOWNS)  # symmetric and positive definite
        own = numpy.array_split(numpy.arange(UNKNOWNS), comm.size)[comm.rank]
        x, steps = solve(comm, xp.array(a[own]), xp.array(b[own]))
        assert numpy.allclose(x.tolist(), numpy.linalg.solve(a, b)[own], rtol=0, atol=1e-9)
        if comm.rank == 0:
            print(f"{comm.size} ranks found the solution of one process in {steps} steps")


if __name__ == "__main__":
    main()
