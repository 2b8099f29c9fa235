"""Executors that run a batch's episodes locally or on a Dask cluster."""
