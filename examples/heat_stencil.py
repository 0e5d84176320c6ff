"""Spreads heat over a plate with a five-point stencil. Each rank has a strip of the plate's rows.

On GPUs:      torchrun --nproc-per-node=2 heat_stencil.py
Without any:  ncclink host torchrun --nproc-per-node=2 heat_stencil.py

CuPy cannot compute without a GPU, so there NumPy takes its place.
"""

import numpy

import ncclink

if ncclink.library_info().is_host:
    xp = numpy
else:
    import cupy as xp

ROWS, COLUMNS, STEPS = 12, 8, 10


def relax(u):
    """Replaces each inner point by its neighbours' mean. The others are halos or fixed edges."""
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.25


def simulate(comm, plate, periodic):
    """Returns this rank's rows. With `periodic`, the plate is a tube, whose ends are joined."""
    start, stop = (ROWS * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    u = xp.array(plate[start : stop + 2])  # with a halo row above and one below
    above = (comm.rank - 1) % comm.size if periodic or start > 0 else None
    below = (comm.rank + 1) % comm.size if periodic or stop < ROWS else None
    for _ in range(STEPS):
        # Messages between two ranks match by their order, and in a tube of two ranks `above` is
        # `below`. So each call moves rows in one direction. Sending to `above` while receiving
        # from `above` would put that rank's first row where its last belongs.
        comm.sendrecv(u[1], u[-1], dst=above, src=below)
        comm.sendrecv(u[-2], u[0], dst=below, src=above)
        relax(u)
    return u[1:-1], slice(start, stop)


def simulate_alone(plate, periodic):
    u = plate.copy()
    for _ in range(STEPS):
        if periodic:
            u[0], u[-1] = u[-2], u[1]
        relax(u)
    return u[1:-1]


def main():
    with ncclink.init() as comm:
        assert comm.size <= ROWS, "each rank needs a row"
        plate = numpy.random.default_rng(0).random((ROWS + 2, COLUMNS + 2))
        for periodic in (False, True):
            strip, rows = simulate(comm, plate, periodic)
            error = abs(strip.tolist() - simulate_alone(plate, periodic)[rows]).max()
            error = comm.all_reduce(error, op="max")
            assert error < 1e-12
            if comm.rank == 0:
                print(f"{periodic=}: {comm.size} ranks differ from one process by {error}")


if __name__ == "__main__":
    main()
