"""Blames each finding on the phase of the test in which it was made, in any process."""

import os
import tempfile
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from anynpu._check import config as project_config
from anynpu._check import findings, mailbox, policy, terminal
from anynpu._check.baseline import Baseline
from anynpu._check.collector import Collector
from anynpu._check.findings import Group


class CheckedSession:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        try:
            self._project = project_config.find(config.rootpath)
            self._baseline = Baseline(self._project)
        except project_config.ConfigError as error:
            raise pytest.UsageError(f"--npu-check: {terminal.printable(str(error))}") from None
        self._directory = tempfile.TemporaryDirectory(
            prefix="anynpu-check-", ignore_cleanup_errors=True
        )
        self._environment = pytest.MonkeyPatch()
        self._reader = mailbox.Reader(Path(self._directory.name))
        self._collector = Collector(Path(self._directory.name))
        self._collector.start()

    def pytest_unconfigure(self) -> None:
        self._collector.stop()
        self._environment.undo()
        self._directory.cleanup()

    # Not sooner: xdist's workers must not take themselves for a test's children.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        self._environment.setenv(mailbox.VARIABLE, self._directory.name)
        if not os.environ.get("ANYNPU_ENGINE", "").strip():
            self._environment.setenv("ANYNPU_ENGINE", "auto")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, None]:
        outcome = yield
        self._blame(outcome.get_result(), waived=set())

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        outcome = yield
        waived = {name for mark in item.iter_markers("npu_waive") for name in mark.args}
        self._blame(outcome.get_result(), waived)

    def _blame(self, report: pytest.TestReport | pytest.CollectReport, waived: set[str]) -> None:
        groups = [group for group in self._new_groups() if group["id"] not in waived]
        errors = [group for group in groups if group["severity"] == "error"]
        if errors and report.passed and not hasattr(report, "wasxfail"):
            report.outcome, report.longrepr = "failed", terminal.describe(errors)
        elif errors:
            report.sections.append(("anynpu check", terminal.describe(errors)))
        for group in groups:
            if group["severity"] == "warning":
                self._warn(group, report.nodeid)

    def _new_groups(self) -> list[Group]:
        self._collector.post_if_changed()
        found = findings.groups_in(self._reader.take())
        return policy.judge(found, self._project, self._baseline)[0]

    def _warn(self, group: Group, test: str) -> None:
        frames = group["evidence"][-1]["frames"]
        file, line = (frames[-1]["file"], frames[-1]["line"]) if frames else ("", 0)
        text = UserWarning(terminal.describe([group]))
        message = warnings.WarningMessage(text, UserWarning, file, line)
        self._config.hook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": "runtest", "nodeid": test, "location": None}
        )
