import pytest


@pytest.fixture(scope="session")
def local_cluster():
    """Starts a Dask cluster whose every listener is on loopback. The dashboard's default is not."""
    from distributed import LocalCluster

    def start_cluster(workers, threads=1, **options):
        dashboards = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
        return LocalCluster(
            n_workers=workers, threads_per_worker=threads, host="127.0.0.1", **dashboards, **options
        )

    return start_cluster
