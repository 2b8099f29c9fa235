"""Run jobs on a Dask cluster and send them content, for eval batches and for workers."""
