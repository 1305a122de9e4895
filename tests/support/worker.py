"""The plugin of a worker process. It runs the tests that processes.py asks for."""

import os
from multiprocessing.connection import Connection

import pytest

_reports = []


def key_of(item):
    """Names a test in both processes. Its id would not, if a parameter is the device."""
    return item.parent.nodeid, item.originalname, tuple(item.callspec.indices.items())


def pytest_addoption(parser):
    parser.addoption("--connection", type=int)


def pytest_runtest_logreport(report):
    _reports.append(report)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    config = session.config
    items = {key_of(item): item for item in session.items if hasattr(item, "callspec")}
    connection = Connection(config.getoption("connection"))
    os.set_inheritable(connection.fileno(), False)
    while request := connection.recv():
        key, next_key = request
        config.hook.pytest_runtest_protocol(item=items[key], nextitem=items.get(next_key))
        connection.send(
            [
                config.hook.pytest_report_to_serializable(config=config, report=report)
                for report in _reports
            ]
        )
        _reports.clear()
    session.testsfailed = 0  # They are reported. The exit status is left to tell of a crash.
    return True
