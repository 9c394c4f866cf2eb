from on_triton import interpreted, pytest_runtest_logreport  # noqa: F401
