"""A server, through its API."""

import hashlib
import uuid
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ireefleet.client.transports import chunks_of
from ireefleet.client.transports.connection import HttpConnection
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.changes.history import CaseHistory, Series
from ireefleet_jobs.devices.health import DeviceAction, DeviceStatus
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.iree.toolchains import RegisteredToolchain, Toolchain
from ireefleet_jobs.protocol.records import JobRecord
from ireefleet_jobs.results.administration import (
    BaselineFilter,
    CaseFilter,
    Collected,
    JobFilter,
    JobHold,
    Retention,
    User,
)
from ireefleet_jobs.results.changes import GateRecord
from ireefleet_jobs.results.evidence import Evidence
from ireefleet_jobs.results.explanation import ExplainSettings, Explanations
from ireefleet_jobs.results.report import (
    ArtifactRecord,
    AttemptLog,
    FoundBaseline,
    JobState,
    JobSummary,
    Progress,
    Report,
    Span,
)
from ireefleet_jobs.results.webhooks import Webhook, WebhookSpec
from ireefleet_jobs.spec.requests import JobComparison, Resubmission, Submission

_SMALL, _AT_ONCE = 64 << 10, 256


class HttpTransport:
    is_embedded = False

    def __init__(self, connection: HttpConnection) -> None:
        self._connection, self._call = connection, connection.call

    def missing(self, digests: Iterable[Digest]) -> set[Digest]:
        return set(self._call("POST", "artifacts/missing", json=list(digests)))

    def upload(self, files: Mapping[Digest, Path]) -> None:
        """Small files go together, since each request costs the server a commit."""
        small = [(digest, path) for digest, path in files.items() if path.stat().st_size <= _SMALL]
        for start in range(0, len(small), _AT_ONCE):
            batch = small[start : start + _AT_ONCE]
            self._call(
                "POST", "artifacts", json={d: b64encode(p.read_bytes()).decode() for d, p in batch}
            )
        for digest in files.keys() - dict(small).keys():
            size = str(files[digest].stat().st_size)
            headers = {"Content-Length": size, "Content-Type": "application/octet-stream"}
            self._call(
                "PUT", f"artifacts/{digest}", partial(chunks_of, files[digest]), headers=headers
            )

    def chunks(self, digest: Digest) -> Iterator[bytes]:
        hasher = hashlib.sha256()
        with self._connection.stream("GET", f"artifacts/{_segment(digest)}") as response:
            for chunk in response.iter_bytes():
                hasher.update(chunk)
                yield chunk
        if f"sha256:{hasher.hexdigest()}" != digest:
            raise UnavailableError(f"Artifact {digest} was damaged on its way. Try again.")

    def module(self, digest: Digest) -> ArtifactRecord:
        return ArtifactRecord.model_validate(
            self._call("GET", f"artifacts/{_segment(digest)}/record")
        )

    def submit(self, submission: Submission, key: str | None) -> str:
        return self._queue("jobs", submission, key)

    def compare_jobs(self, wanted: JobComparison, key: str | None) -> str:
        return self._queue("rematches", wanted, key)

    def explain(self, wanted: ExplainSettings, key: str | None) -> str:
        return self._queue("explanations", wanted, key)

    def explanations(self, job_id: str) -> Explanations:
        return Explanations.model_validate(self._call("GET", f"explanations/{job_id}"))

    def explanation_folder(self, job_id: str, result_id: str) -> Iterator[bytes]:
        path = f"explanations/{job_id}/{_segment(result_id)}"
        with self._connection.stream("GET", path) as response:
            yield from response.iter_bytes()

    def resubmit(self, reference: str, wanted: Resubmission, key: str | None) -> str:
        return self._queue(f"jobs/{_segment(reference)}/resubmit", wanted, key)

    def baseline(self, job_id: str, wanted: BaselineFilter) -> FoundBaseline | None:
        found = self._call("GET", f"jobs/{_segment(job_id)}/baseline", params=_query(wanted))
        return FoundBaseline.model_validate(found) if found else None

    def record_gate(self, job_id: str, record: GateRecord) -> None:
        self._call("PUT", f"jobs/{_segment(job_id)}/gate", json=record.model_dump(mode="json"))

    def case_history(self, wanted: CaseFilter) -> list[CaseHistory]:
        listed = self._call("GET", "case-history", params=_query(wanted))
        return [CaseHistory.model_validate(each) for each in listed]

    def pin(self, job_id: str, *, is_pinned: bool) -> None:
        self._call("POST" if is_pinned else "DELETE", f"jobs/{job_id}/pin")

    def hold_jobs(self, holder: str, hold: JobHold) -> None:
        self._call("PUT", f"holds/{holder}", json=hold.model_dump())

    def release_jobs(self, holder: str) -> None:
        self._call("DELETE", f"holds/{holder}", once=True)

    def cancel(self, job_id: str) -> None:
        self._call("POST", f"jobs/{job_id}/cancel")

    def retry(self, job_id: str) -> None:
        self._call("POST", f"jobs/{job_id}/retry", once=True)

    def summary(self, reference: str) -> JobSummary:
        return JobSummary.model_validate(
            self._call("GET", "lookup/job", params={"reference": reference})
        )

    def jobs(self, wanted: JobFilter) -> list[JobSummary]:
        listed = self._call("GET", "jobs", params=_query(wanted))
        return [JobSummary.model_validate(each) for each in listed]

    def progress(self, job_id: str) -> Progress:
        return Progress.model_validate(self._call("GET", f"jobs/{job_id}/progress", once=True))

    def report(self, job_id: str) -> Report:
        return Report.model_validate(self._call("GET", f"jobs/{job_id}"))

    def logs(self, reference: str) -> list[AttemptLog]:
        listed = self._call("GET", "lookup/attempts", params={"reference": reference})
        return [AttemptLog.model_validate(each) for each in listed]

    def timeline(self, job_id: str) -> list[Span]:
        return [Span.model_validate(each) for each in self._call("GET", f"jobs/{job_id}/timeline")]

    def evidence(self, job_id: str) -> list[Evidence]:
        listed = self._call("GET", f"jobs/{job_id}/evidence")
        return [Evidence.model_validate(each) for each in listed]

    def job_record(self, job_id: str) -> JobRecord:
        return JobRecord.model_validate(self._call("GET", f"jobs/{job_id}/record"))

    def reproducer(self, result_id: str) -> Iterator[bytes]:
        with self._connection.stream(
            "GET", f"results/{_segment(result_id)}/reproducer"
        ) as response:
            yield from response.iter_bytes()

    def await_end(self, job_id: str, seconds: float) -> JobState:
        return JobState(
            self._call("GET", f"jobs/{job_id}/state", params={"wait": seconds}, once=True)
        )

    def nodes(self) -> list[Node]:
        return [Node.model_validate(each) for each in self._call("GET", "nodes")]

    def devices(self) -> list[DeviceStatus]:
        return [DeviceStatus.model_validate(each) for each in self._call("GET", "devices")]

    def tend_devices(self, action: DeviceAction, references: Sequence[str]) -> list[str]:
        return list(self._call("POST", f"devices/{action}", json=list(references)))

    def history(self, wanted: CaseFilter) -> list[Series]:
        listed = self._call("GET", "history", params=_query(wanted))
        return [Series.model_validate(each) for each in listed]

    def toolchains(self) -> list[RegisteredToolchain]:
        return [
            RegisteredToolchain.model_validate(each) for each in self._call("GET", "toolchains")
        ]

    def releases(self) -> list[str]:
        return list(self._call("GET", "releases", once=True))

    def add_toolchain(self, toolchain: Toolchain) -> None:
        self._call("POST", "toolchains", json=toolchain.model_dump())

    def remove_toolchain(self, name: str) -> None:
        self._call("DELETE", "toolchains", params={"name": name}, once=True)

    def collect_garbage(self, retention: Retention) -> Collected:
        stated = {**retention.with_units(), "dry_run": retention.dry_run}
        return Collected.model_validate(self._call("POST", "gc", json=stated, once=True))

    def create_token(self, user: User) -> str:
        return str(
            self._call(
                "POST", "tokens", json=user.model_dump(mode="json", exclude_none=True), once=True
            )["token"]
        )

    def revoke_token(self, name: str) -> None:
        self._call("DELETE", "tokens", params={"name": name}, once=True)

    def users(self) -> list[User]:
        listed, known = self._call("GET", "tokens"), User.model_fields.keys()
        return [User.of({key: each[key] for key in known & each.keys()}) for each in listed]

    def webhooks(self) -> list[Webhook]:
        return [Webhook.model_validate(each) for each in self._call("GET", "webhooks")]

    def add_webhook(self, spec: WebhookSpec) -> str:
        body = spec.model_dump(mode="json")
        return str(self._call("POST", "webhooks", json=body, once=True)["secret"])

    def remove_webhook(self, name: str) -> None:
        self._call("DELETE", "webhooks", params={"name": name}, once=True)

    def test_webhook(self, name: str) -> None:
        self._call("POST", "webhooks/test", params={"name": name}, once=True)

    def keep_running(self, own_job: str | None = None) -> None:
        """The server does, whether or not we stay."""

    def close(self) -> None:
        self._connection.close()

    def _queue(self, path: str, wanted: Value, key: str | None) -> str:
        body = wanted.model_dump(mode="json", exclude_unset=True)
        headers = {"Idempotency-Key": key or uuid.uuid4().hex}
        return str(self._call("POST", path, json=body, headers=headers)["id"])


def _query(wanted: Value) -> dict[str, Any]:
    return wanted.model_dump(mode="json", exclude_none=True)


def _segment(text: str) -> str:
    return quote(text, safe=":", errors="replace")
