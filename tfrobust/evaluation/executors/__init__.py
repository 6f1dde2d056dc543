"""Executors that run per-image work in this process or on a Dask cluster."""
