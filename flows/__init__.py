"""Prefect flows, one module a job."""
