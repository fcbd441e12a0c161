# `make test-installs` and `make test-kubernetes` run these, which take minutes.
collect_ignore = ["test_installs.py", "test_cluster.py"]
