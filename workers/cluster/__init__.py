"""Run a run's workers and checks on a Dask cluster, and relay their state to the user's store."""
