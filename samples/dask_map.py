"""Maps a KL kernel over a Dask array, on a cluster of worker processes.

A kernel pickles as its source, so the workers need klc and nothing else.

    python samples/dask_map.py
"""

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import klc

SOURCE = """
# Scales each row to length 1.
kernel normalise(x: f32[*B, N]) -> (y: f32[*B, N]) {
    parallel b in B {
        let row = x[b, :]
        y[b, :] = row * rsqrt(sum(row * row))
    }
}
"""


def main() -> None:
    normalise = klc.compile(SOURCE).normalise
    points = da.random.default_rng(0).random((8000, 64), dtype=np.float32, chunks=(1000, 64))
    # With `meta`, Dask need not call the kernel on an empty block to learn what it returns.
    directions = points.map_blocks(normalise, meta=np.empty((0, 0), np.float32))

    with (
        LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        # Dask already keeps every core busy.
        client.run(klc.set_num_threads, 1)
        lengths = da.linalg.norm(directions, axis=1).compute()
    print(f"{len(lengths)} rows, with lengths from {lengths.min():.4f} to {lengths.max():.4f}")


if __name__ == "__main__":
    main()
